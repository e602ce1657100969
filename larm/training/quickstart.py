"""`larm quickstart`: evaluation, SFT, PPO and evaluation again, then a before-and-after table."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from rich.table import Table

from larm.common import logging
from larm.common.config import Config
from larm.common.run_folder import RunFolder
from larm.common.text_files import read_versioned
from larm.evaluation import runner
from larm.evaluation.statistics import paired_difference
from larm.training.rl import train_rl
from larm.training.sft import check_sft_settings, train_sft

_ROWS = (
    ("sampled pass@1", "pass@1", "samples.jsonl"),
    ("greedy pass@1", "greedy_pass@1", "greedy_samples.jsonl"),
)


def quickstart(config: Config) -> None:
    """Stages that have finished are not run again, so the same command continues a stopped run."""
    check_sft_settings(config)
    with RunFolder(config, "quickstart") as run:
        run.start()

        def stage(name: str, model: str | Path) -> Config:
            logging.configure(name)
            return config.model_copy(
                update={"output_dir": str(run.path / name), "model": str(model)}
            )

        before = _evaluated(stage("eval-before", config.model))
        train_sft(stage("sft", config.model))
        train_rl(stage("rl", run.path / "sft" / "final"))
        after = _evaluated(stage("eval-after", run.path / "rl" / "final"))
        run.finish()

    title = f"{after['tasks']} {after['split']} tasks, before and after SFT and RL"
    table = Table("", "Before", "After", "Gain in points (95% interval)", title=title)
    for label, key, file in _ROWS:
        if key in before:
            old, new = (_scores(run.path / name / file) for name in ("eval-before", "eval-after"))
            both = sorted(old.keys() & new.keys())
            gain, (low, high) = paired_difference([old[t] for t in both], [new[t] for t in both])
            change = f"{100 * gain:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
            table.add_row(label, f"{before[key]:.1%}", f"{after[key]:.1%}", change)
    logging.console().print(table)
    logging.console().print(logging.as_text(f"The trained model is in {run.path / 'rl' / 'final'}"))


def _evaluated(config: Config) -> dict[str, Any]:
    results = Path(str(config.output_dir), "results.json")
    return (
        read_versioned(results, runner.FORMAT_VERSION)
        if results.exists()
        else runner.evaluate(config)
    )


def _scores(samples: Path) -> dict[str, float]:
    passes = defaultdict(list)
    for row in map(json.loads, samples.read_text().splitlines()):
        if row["status"] != "sandbox_error":
            passes[row["task_id"]].append(row["passed"])
    return {task_id: sum(each) / len(each) for task_id, each in passes.items()}
