"""`onefile-rl sweep`, from a clone in which the package is not installed.

python benchmarks/sweep.py --scripts ppo.py trpo.py --envs CartPole-v1 --flags "total-timesteps=3e5"
"""

import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))

from onefile_rl.sweep.command import Args, main, plan
from onefile_rl.sweep.jobs import Job, run_all, usable_cores

__all__ = ["Args", "Job", "main", "plan", "run_all", "usable_cores"]

if __name__ == "__main__":
    main()
