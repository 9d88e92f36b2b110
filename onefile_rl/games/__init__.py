"""PettingZoo's games as batched envs, for ppo_general.py. Nothing here imports PettingZoo itself."""
