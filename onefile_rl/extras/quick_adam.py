"""Call Adam's kernel directly. On a small network, torch's checks around it take longer than it does."""

from collections.abc import Callable
from types import MethodType, NoneType
from typing import Any

import torch


def shortcuts(optimizer: Any) -> dict[str, Callable]:
    """Methods to put in place of the optimizer's own."""
    full_step, one = optimizer.step, torch.tensor(1.0)

    def step(_self: object, closure: Callable | None = None) -> object:
        group, *others = optimizer.param_groups
        weights = group["params"]
        gradients, saved = [weight.grad for weight in weights], list(map(optimizer.state.get, weights))
        is_plain = group["fused"] and not (others or group["amsgrad"] or group["decoupled_weight_decay"])
        has_extras = closure or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        is_ready = all(saved) and weights[0].is_cpu and NoneType not in map(type, gradients)
        if has_extras or not (is_plain and is_ready):
            return full_step(closure)
        means, squares, steps = ([own[name] for own in saved] for name in ("exp_avg", "exp_avg_sq", "step"))
        settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        settings["beta1"], settings["beta2"] = group["betas"]
        with torch.no_grad():
            torch._foreach_add_(steps, [one] * len(steps))
            return torch._fused_adam_(weights, gradients, means, squares, [], steps, **settings)

    def zero_grad(set_to_none: bool = True) -> None:
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            weight.grad = None if set_to_none or weight.grad is None else weight.grad.zero_()

    is_untouched = type(optimizer) is torch.optim.Adam and "step" not in vars(optimizer)  # by a scheduler
    return {"step": MethodType(step, optimizer), "zero_grad": zero_grad} if is_untouched else {}
