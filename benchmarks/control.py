"""Train Stable-Baselines3's PPO and sb3-contrib's TRPO on our v5 envs, and score them as we score ourselves.

The published figures come from older envs, so these runs say what the same settings give today.
The settings are those of RL Baselines3 Zoo at commit 22e3ff2. Runs that the file holds are skipped.

    python benchmarks/control.py --algorithms trpo --envs Walker2d-v5 --seeds 4 5 6 7 8 9 10
"""

import csv
from dataclasses import dataclass
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch
import tyro

from onefile_rl.console import plain_errors
from onefile_rl.folders.runs import check_output

WIDE_RELU = {"log_std_init": -2, "ortho_init": False, "activation_fn": torch.nn.ReLU, "net_arch": [256, 256]}
PPO_SETTINGS: dict[str, dict[str, Any]] = {
    "Hopper-v5": {
        **{"gamma": 0.999, "gae_lambda": 0.99, "n_epochs": 5, "learning_rate": 9.80828e-5, "clip_range": 0.2},
        **{"ent_coef": 2.29519e-3, "vf_coef": 0.835671, "max_grad_norm": 0.7, "policy_kwargs": WIDE_RELU},
    },
    "Walker2d-v5": {
        **{"gamma": 0.99, "gae_lambda": 0.95, "n_epochs": 20, "learning_rate": 5.05041e-5, "clip_range": 0.1},
        **{"ent_coef": 5.85045e-4, "vf_coef": 0.871923, "max_grad_norm": 1},
    },
}
FUSED_ADAM = {"optimizer_kwargs": {"eps": 1e-5, "fused": True}}  # their Adam and epsilon, in less time
TRPO_SETTINGS = {"n_steps": 1024, "batch_size": 128, "cg_max_steps": 25, "n_critic_updates": 20}
COLUMNS = ["algorithm", "env_id", "seed", "steps", "test_return"]


@dataclass
class Args:
    algorithms: tuple[Literal["trpo", "ppo"], ...] = ("trpo", "ppo")
    envs: tuple[Literal["Hopper-v5", "Walker2d-v5"], ...] = ("Hopper-v5", "Walker2d-v5")
    seeds: tuple[int, ...] = (1, 2, 3)
    total_timesteps: int = 1_000_000
    results: Path = Path(__file__).resolve().parent / "results" / "control.csv"


def test_return(algorithm: str, env_id: str, seed: int, steps: int) -> float:
    """The final policy's mean return over ten new episodes, with deterministic actions."""
    make_envs = import_module("stable_baselines3.common.env_util").make_vec_env
    normalize = import_module("stable_baselines3.common.vec_env").VecNormalize
    if algorithm == "ppo":
        learner, num_envs = import_module("stable_baselines3").PPO, 1
        settings: dict[str, Any] = {"n_steps": 512, "batch_size": 32} | PPO_SETTINGS[env_id]
        settings["policy_kwargs"] = settings.get("policy_kwargs", {}) | FUSED_ADAM
    else:
        learner, num_envs, settings = import_module("sb3_contrib").TRPO, 2, TRPO_SETTINGS
    envs = normalize(make_envs(env_id, num_envs, seed), gamma=settings.get("gamma", 0.99))
    model = learner("MlpPolicy", envs, seed=seed, device="cpu", **settings).learn(steps)

    test_env = normalize(make_envs(env_id, 1, seed + 10_000), training=False, norm_reward=False)
    test_env.obs_rms = envs.obs_rms
    evaluate = import_module("stable_baselines3.common.evaluation").evaluate_policy
    return fmean(evaluate(model, test_env, 10, deterministic=True, return_episode_rewards=True)[0])


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    with plain_errors():
        check_output(args.results, "--results")
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)  # checks that change no number
    if not args.results.exists():
        args.results.write_text(",".join(COLUMNS) + "\n")
    for algorithm, env_id, seed in product(args.algorithms, args.envs, args.seeds):
        run = [algorithm, env_id, str(seed), str(args.total_timesteps)]
        if run not in (row[:-1] for row in csv.reader(args.results.read_text().splitlines())):
            line = ",".join([*run, f"{test_return(algorithm, env_id, seed, args.total_timesteps):.1f}"])
            print(line, flush=True)
            with args.results.open("a") as file:
                file.write(line + "\n")


if __name__ == "__main__":
    main()
