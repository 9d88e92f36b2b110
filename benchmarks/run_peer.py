"""Train Stable-Baselines3, sb3-contrib or SBX with the settings of one of our scripts, for speed.py."""

import json
import sys
from importlib import import_module
from typing import Any

import torch


def make_model(library: str, settings: dict[str, Any], log_dir: str) -> Any:
    envs = import_module("stable_baselines3.common.env_util").make_vec_env(
        settings["env_id"], settings["num_envs"], seed=settings["seed"]
    )
    if settings["norm_obs"]:
        envs = import_module("stable_baselines3.common.vec_env").VecNormalize(envs, gamma=settings["gamma"])
    shared = {
        "n_steps": settings["num_steps"],
        "batch_size": settings["num_envs"] * settings["num_steps"] // settings["num_minibatches"],
        "learning_rate": settings["learning_rate"],
        "policy_kwargs": {"net_arch": settings["hidden_sizes"]},
        "tensorboard_log": log_dir,
        "seed": settings["seed"],
        "device": "cpu",
    }
    ppo = {"n_epochs": settings["update_epochs"], "ent_coef": settings["ent_coef"]}
    if settings.get("lstm"):  # one LSTM for actor and critic, as ours has, which is the faster way
        memory = {"lstm_hidden_size": settings["lstm_size"], "shared_lstm": True, "enable_critic_lstm": False}
        shared["policy_kwargs"] |= memory
        return import_module(library).RecurrentPPO("MlpLstmPolicy", envs, **ppo, **shared)
    if library == "sb3_contrib":
        return import_module(library).TRPO(
            "MlpPolicy",
            envs,
            n_critic_updates=settings["update_epochs"],
            cg_max_steps=settings["cg_iters"],
            sub_sampling_factor=1,  # it would subsample the gradient too, where we subsample only the Fisher
            **shared,
        )
    return import_module(library).PPO("MlpPolicy", envs, **ppo, **shared)


def main() -> None:
    library, settings, log_dir = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
    torch.set_num_threads(1)
    model = make_model(library, settings, log_dir)
    model.learn(settings["total_timesteps"])


if __name__ == "__main__":
    main()
