"""Run by test_dppo.py in each of two processes. Saves this worker's batch and its step to rank<N>.pt."""

import torch

import ppo_atari
from helpers import flat, small_args

SETTINGS = {"num_envs": 4, "num_steps": 6, "num_minibatches": 1, "norm_adv": False, "max_grad_norm": 0.01}

if __name__ == "__main__":
    with ppo_atari.join_workers(), ppo_atari.prepared(small_args(ppo_atari, **SETTINGS)) as args:
        envs = ppo_atari.Envs(args, ppo_atari.rank(), 2)
        envs.start(0)
        agent, buffer = ppo_atari.Agent(envs.num_actions, args), ppo_atari.RolloutBuffer(6, 2, "cpu")
        torch.manual_seed(ppo_atari.rank())
        ppo_atari.collect_rollout(agent, envs, buffer, "cpu")
        batch = ppo_atari.make_batch(buffer, args)
        ppo_atari.update(agent, torch.optim.SGD(agent.parameters(), 1.0), buffer, 0.1, args)
        torch.save({"batch": list(batch), "end": flat(agent.parameters())}, f"rank{ppo_atari.rank()}.pt")
