"""`larm compare`: is one evaluation better than another, task for task?"""

import statistics
from dataclasses import dataclass
from pathlib import Path

from rich.table import Table

from larm.common.config_loading import flatten
from larm.common.errors import UserError
from larm.common.logging import as_text, console, logger
from larm.evaluation.results import Evaluation
from larm.evaluation.scores import Line, task_scores
from larm.evaluation.statistics import Interval, mean_interval, paired_difference

_CONDITIONS = ("data", "split", "template", "decoding", "judge")
_TASKS_NAMED = 10


@dataclass(frozen=True)
class Comparison:
    """Of pass@1, on the tasks that both sides graded."""

    decoding: str
    before: tuple[float, Interval]
    after: tuple[float, Interval]
    gain: tuple[float, Interval]
    gains: dict[str, float]
    """By task id, the largest change first."""

    @property
    def won(self) -> list[str]:
        return [task_id for task_id, gain in self.gains.items() if gain > 0]

    @property
    def lost(self) -> list[str]:
        return [task_id for task_id, gain in self.gains.items() if gain < 0]

    @property
    def conclusion(self) -> str:
        low, high = self.gain[1]
        return "better" if low > 0 else "worse" if high < 0 else "within noise"


def compare_lines(decoding: str, before: list[Line], after: list[Line]) -> Comparison | None:
    """None where they have no task in common."""
    old, new = task_scores(before), task_scores(after)
    shared = sorted(old.keys() & new.keys())
    if not shared:
        return None
    sides = [[scores[task_id] for task_id in shared] for scores in (old, new)]
    samples = [round(len(before) / len(old)), round(len(after) / len(new))]
    if "greedy" in decoding:  # Repeats of a greedy reply add nothing.
        samples = [1, 1]
    first, second = (
        (statistics.fmean(side), mean_interval(side, count))
        for side, count in zip(sides, samples, strict=True)
    )
    gains = {task_id: new[task_id] - old[task_id] for task_id in shared}
    largest_first = dict(sorted(gains.items(), key=lambda item: -abs(item[1])))
    gain = paired_difference(sides[0], sides[1], min(samples))
    return Comparison(decoding, first, second, gain, largest_first)


def compare(before: Evaluation, after: Evaluation) -> list[Comparison]:
    old, new = before.by_decoding, after.by_decoding
    pairs = [(name, old[name], new[name]) for name in old if name in new]
    unlike = (f"{next(iter(old))} against {next(iter(new))}", before.samples, after.samples)
    return [each for pair in pairs or [unlike] if (each := compare_lines(*pair))]


def differences(before: Evaluation, after: Evaluation) -> list[str]:
    """All that the two did differently, other than using another model."""
    old, new = (
        dict(flatten({key: each.results.get(key) for key in _CONDITIONS}))
        for each in (before, after)
    )
    return [
        f"{key} was {old.get(key)}, then {new.get(key)}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]


def compare_folders(first: Path, second: Path) -> None:
    before, after = Evaluation.read(first), Evaluation.read(second)
    comparisons = compare(before, after)
    if not comparisons:
        raise UserError(
            f"{first} and {second} have no task in common. "
            "Evaluate both models on the same data and split."
        )
    for difference in differences(before, after):
        logger.warning("These differ in more than the model: %s.", difference)
    shared = len(comparisons[0].gains)
    counts = [len(task_scores(each.samples)) for each in (before, after)]
    if shared < max(counts):
        logger.warning("Of %d and %d tasks, the %d in both are compared.", *counts, shared)
    for name, side in (("Before", before), ("After", after)):
        console().print(as_text(f"{name}: {side.results.get('model')}"), soft_wrap=True)
        if seen := side.results.get("seen_in_training"):
            logger.warning("%s was trained on %d of its tasks.", side.results["model"], len(seen))
    console().print(table(comparisons))
    for each in comparisons:
        for outcome, tasks in (("Won", each.won), ("Lost", each.lost)):
            named = ", ".join(f"{task} ({each.gains[task]:+.0%})" for task in tasks[:_TASKS_NAMED])
            more = f" and {len(tasks) - _TASKS_NAMED} more" * (len(tasks) > _TASKS_NAMED)
            if tasks:
                console().print(as_text(f"{outcome}, {each.decoding}: {named}{more}"))


def table(comparisons: list[Comparison]) -> Table:
    columns = ("Before", "After", "Gain in points (95% interval)", "Won", "Lost", "")
    result = Table("Decoding", *columns, title=f"pass@1 on {len(comparisons[0].gains)} tasks")
    for each in comparisons:
        gain, (low, high) = each.gain
        result.add_row(
            *(as_text(each.decoding), f"{each.before[0]:.1%}", f"{each.after[0]:.1%}"),
            f"{100 * gain:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})",
            *(str(len(each.won)), str(len(each.lost)), each.conclusion),
        )
    return result
