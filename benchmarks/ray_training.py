"""PPO with the learner on one Ray node and two workers on another, one of which is killed midway.

python -m benchmarks.network python -m benchmarks.ray_training [KEY=VALUE ...]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import KODCODE
from benchmarks.network import two_nodes

STEPS = 4
SHOWN = (
    *("step", "reward", "staleness", "stale_groups", "lost_workers"),
    *("weight_bytes", "seconds_sample", "seconds_learn"),
)


def kill_a_worker(kind: str) -> None:
    """The newest: an older one may be on its way out already."""
    processes = psutil.process_iter(["cmdline"])
    workers = [each for each in processes if f"ray::{kind}" in "".join(each.info["cmdline"] or ())]
    max(workers, key=lambda worker: worker.pid).kill()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, two_nodes(0, 2, store_mb=2500) as address:
        words = [
            *("configs/kodcode-cpu.yaml", f"data.source={KODCODE}", f"output_dir={folder}"),
            *("rl.rollouts=ray", f"ray.address={address}", "ray.rollout_workers=2", "threads=1"),
            *(f"rl.steps={STEPS}", "rl.prompts_per_step=4", "rl.validate_every=0", *sys.argv[1:]),
        ]
        with subprocess.Popen([sys.executable, "-m", "larm", "rl", *words]) as learner:
            midway = Path(folder, "rollouts", f"step-{STEPS // 2:06d}.jsonl")
            while learner.poll() is None and not midway.exists():
                time.sleep(0.1)
            kill_a_worker("RolloutWorker")
        assert learner.returncode == 0 and Path(folder, "final", "config.json").exists()
        for line in map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()):
            print({name: round(line[name], 2) for name in SHOWN})


if __name__ == "__main__":
    main()
