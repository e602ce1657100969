"""Finds what a run has recorded so far. Nothing here takes the run's lock or needs torch."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

from larm.common.config import Config
from larm.common.errors import UserError
from larm.common.text_files import read_lines
from larm.evaluation.results import RESULTS, Evaluation
from larm.evaluation.scores import Line, mean_score, read_replies
from larm.reporting.trends import Trend
from larm.runtime import run_folder
from larm.runtime.run_folder import (
    EVAL,
    EVAL_AFTER,
    EVAL_BEFORE,
    EVAL_SFT,
    METRICS,
    is_run,
    reply_files,
)

TRAIN = "train"
"""The origin of the replies that were trained on."""
BEFORE_SFT = -1
"""Stands for the step of the quickstart's untrained model. Its step 0 comes after SFT."""

_BENCHMARK_METRIC = re.compile(r"benchmark/(.*)/pass@1")
_SOURCE_METRIC = re.compile(r"source/(.*)/groups", re.DOTALL)


@dataclass(frozen=True)
class Batch:
    """A step's rollouts, or one pass of a validation or an evaluation."""

    run: str
    origin: str
    step: int
    writer: str = field(compare=False)
    """Which model wrote the replies, in words."""
    read: Callable[[], list[Line]] = field(compare=False)
    template: str = field(default="", compare=False)
    """All that the model saw, with `{prompt}` for the task's text. Only evaluations record it."""


@dataclass(frozen=True)
class Recorded:
    """A run's settings, metrics, replies and evaluations, as its folder holds them now."""

    path: Path
    name: str
    command: str
    is_finished: bool
    config: Config
    sft_metrics: list[dict[str, Any]]
    rl_metrics: list[dict[str, Any]]
    last_step: int
    rollout_files: dict[int, Path]
    validations: dict[int, list[Line]]
    evaluations: dict[int, Evaluation]
    """By step, in order."""
    shown_folders: list[Path]
    """Where `evaluations` are from."""
    other_folders: list[Path]
    """The run's other evaluations."""

    @classmethod
    def read(cls, path: Path, name: str) -> "Recorded":
        state = run_folder.read_state(path)
        command = state["command"]
        if command == "data":
            raise UserError(f"{path} holds a data set. Name the output_dir of a training run.")
        sft, rl = (path if command == stage else path / stage for stage in ("sft", "rl"))
        sft_metrics, rl_metrics = _metrics(sft), _metrics(rl)
        last_step = max((line["step"] for line in rl_metrics or sft_metrics), default=0)
        finished = _finished_evaluations(path)
        if command == "quickstart":
            stages = {
                BEFORE_SFT: path / EVAL_BEFORE,
                0: path / EVAL_SFT,
                last_step: path / EVAL_AFTER,
            }
            shown = [folder for folder in stages.values() if folder in finished]
            evaluations = {step: Evaluation.read(x) for step, x in stages.items() if x in shown}
        else:
            own = ((folder, _by_step(folder, path, last_step)) for folder in finished)
            shown, evaluations = next((([x], found) for x, found in own if found), ([], {}))
            if (path / RESULTS).exists():
                shown, evaluations = [path], _by_step(path, path, last_step)
        validations = reply_files(rl, "validation")
        return cls(
            path=path,
            name=name,
            command=command,
            is_finished=state["finished_steps"] is not None,
            config=run_folder.stored_config(path),
            sft_metrics=sft_metrics,
            rl_metrics=rl_metrics,
            last_step=last_step,
            rollout_files=reply_files(rl, "rollouts"),
            validations={step: read_replies(file) for step, file in validations.items()},
            evaluations=evaluations,
            shown_folders=shown,
            other_folders=[folder for folder in finished if folder not in shown],
        )

    @property
    def settings(self) -> dict[str, Any]:
        """Without the sections that its command does not read."""
        return self.config.model_dump(exclude=self.config.sections_unused_by(self.command))

    @property
    def after(self) -> Evaluation | None:
        """The evaluation of its latest model."""
        return self.evaluations.get(self.evaluated_step)

    @property
    def trained_sources(self) -> list[str]:
        """Empty unless the tasks are a mix."""
        names = {name for line in self.rl_metrics for name in line}
        return sorted(found[1] for name in names if (found := _SOURCE_METRIC.fullmatch(name)))

    @property
    def validation_scores(self) -> dict[int, float]:
        """The metrics have no line for step 0."""
        start = mean_score(self.validated("greedy").get(0, []))
        return ({0: start[0]} if start else {}) | series(self.rl_metrics, "valid_pass@1")

    @property
    def benchmark_scores(self) -> dict[str, dict[int, float]]:
        """Each one's greedy pass@1 during RL, by step. The metrics have no line for step 0."""
        rl = self.path if self.command == "rl" else self.path / "rl"
        first = reply_files(rl, "validation-benchmarks").get(0)
        at_the_start = read_replies(first) if first else []
        keys = {key for line in self.rl_metrics for key in line}
        scores = {}
        for name in sorted(found[1] for key in keys if (found := _BENCHMARK_METRIC.fullmatch(key))):
            start = mean_score([line for line in at_the_start if line.get("benchmark") == name])
            later = series(self.rl_metrics, f"benchmark/{name}/pass@1")
            scores[name] = ({0: start[0]} if start else {}) | later
        return scores

    @property
    def sft_loss(self) -> Trend:
        return Trend(series(self.sft_metrics, "loss").values())

    @property
    def reward_parts(self) -> list[str]:
        """Their names. None where the tests are the whole reward."""
        own = self.config.rl.reward_names
        return ["tests", *own] if own else []

    @property
    def evaluated_step(self) -> int:
        return max(
            (step for step in self.evaluations if step != BEFORE_SFT), default=self.last_step
        )

    def inside(self, folders: list[Path]) -> list[str]:
        return [str(folder.relative_to(self.path)) for folder in folders]

    def batches(self) -> Iterator[Batch]:
        """Yields all of its replies, sorted by which model wrote them and how."""
        for step, path in self.rollout_files.items():
            read = functools.partial(read_replies, path)
            yield Batch(self.name, TRAIN, step, self._writer(step), read)
        for decoding in ("sampled", "greedy"):
            yield from self.validation_batches(decoding)
        for step in self.evaluations:
            yield from self.evaluation_batches(step).values()

    def validated(self, decoding: str) -> dict[int, list[Line]]:
        """Returns the validations' replies of one way of decoding, by step."""
        chosen = {
            step: [line for line in lines if line.get("decoding") == decoding]
            for step, lines in self.validations.items()
        }
        return {step: lines for step, lines in chosen.items() if lines}

    def validation_batches(self, decoding: str) -> list[Batch]:
        return [
            Batch(self.name, validation_origin(decoding), step, self._writer(step), lines.copy)
            for step, lines in self.validated(decoding).items()
        ]

    def evaluation_batches(self, step: int) -> dict[str, Batch]:
        """Returns an evaluation's batches, by the way of decoding."""
        evaluation = self.evaluations[step]
        writer, template = self._writer(step), evaluation.results.get("template", "")
        return {
            name: Batch(
                self.name, evaluation_origin(evaluation, name), step, writer, lines.copy, template
            )
            for name, lines in evaluation.by_decoding.items()
        }

    def _writer(self, step: int) -> str:
        if step == BEFORE_SFT:
            return "Untrained (before SFT)"
        if step:
            return f"Step {step}"
        if self.command == "quickstart":
            return "Step 0 (after SFT)"
        model = self.evaluations[0].results["model"] if 0 in self.evaluations else self.config.model
        return f"Step 0 ({model})" if self.last_step or self.evaluated_step else model


def validation_origin(decoding: str) -> str:
    return f"valid, {decoding}"


def evaluation_origin(evaluation: Evaluation, decoding: str) -> str:
    return f"eval on {evaluation.results['split']}, {decoding}"


def series(metrics: list[dict[str, Any]], name: str) -> dict[int, float]:
    """By step. A metric is absent from the steps that it does not apply to."""
    values = {line["step"]: line.get(name) for line in metrics}
    return {step: value for step, value in values.items() if is_number(value)}


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


def _finished_evaluations(run: Path) -> list[Path]:
    """`eval` comes first. A quickstart's stages are runs too, and may hold evaluations."""
    patterns = (f"{folder}{EVAL}*/{RESULTS}" for folder in ("", "sft/", "rl/"))
    return [
        folder for pattern in patterns for folder in sorted(x.parent for x in run.glob(pattern))
    ]


def _by_step(folder: Path, run: Path, last_step: int) -> dict[int, Evaluation]:
    """Empty where the folder is in the run, but scores some other model."""
    last = Evaluation.read(folder)
    steps = [point["step"] for point in last.results.get("curve", [])]
    if not steps:
        own = 0 if folder == run else _step_of(str(last.results["model"]), run, last_step)
        return {} if own is None else {own: last}
    earlier = {step: folder / run_folder.step_name(step) for step in steps[:-1]}
    kept = {
        step: Evaluation.read(path) for step, path in earlier.items() if (path / RESULTS).exists()
    }
    return kept | {steps[-1]: last}


def _step_of(model: str, run: Path, last_step: int) -> int | None:
    """By the path's ending, as the run may have been moved."""
    name = re.escape(run.resolve().name)
    if found := re.search(rf"(?:^|/){name}/(?:final|checkpoints/[a-z]+-(\d+))/?$", model):
        return int(found[1] or last_step)
    return 0 if model == run_folder.stored_config(run).model else None


def _metrics(run: Path) -> list[dict[str, Any]]:
    path, metrics = run / METRICS, []
    for number, text in enumerate(read_lines(path) if is_run(run) and path.exists() else (), 1):
        try:
            line = json.loads(text)
            metrics.append(line | {"step": int(line["step"])})
        except (ValueError, TypeError, KeyError, RecursionError):
            # A last line without its newline is being written just now.
            if text.strip() and text.endswith("\n"):
                raise UserError(f"{path}, line {number}: damaged.") from None
    return metrics
