"""What looks wrong with a run, and what to try: for the report, and for the log while RL trains."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from larm.common.config import RlConfig
from larm.common.errors import UserError
from larm.common.logging import logger
from larm.common.records import Status
from larm.common.text_files import whole_json_lines
from larm.evaluation.comparison import differences
from larm.evaluation.scores import Line, mean_score, read_replies
from larm.reporting.census import LOOKUP_TABLE, kinds_of
from larm.reporting.recorded import Recorded, is_number
from larm.reporting.trends import Trend
from larm.runtime.run_folder import METRICS, reply_files

_ENTROPY_LEFT = 0.25
_CUT_OFF = 0.2
_FLAT = 0.75
_MOST = 0.5
_REWARD_RISE = 0.02
# The best of several noisy scores is high by chance, so a fall from it must be larger.
_FALL_FROM_FIRST, _FALL_FROM_BEST = 0.03, 0.1
# A healthy run's first batch or two may well be flat, or cut off.
_STEPS_BEFORE_JUDGING = 5


class TrainingHistory:
    """Takes the lines of `metrics.jsonl` in order, from a folder or from the running loop."""

    def __init__(self, rl: RlConfig) -> None:
        self.rl = rl
        self.steps = self.critic_only_steps = 0
        self.has_had_signal = False
        """Whether any step's rewards told the policy which replies were better."""
        self.trends: dict[str, Trend] = defaultdict(Trend)
        self.validation_scores: list[float] = []
        self.best_validation_score = 0.0

    def add(self, metrics: Mapping[str, Any]) -> None:
        """Step 0 has only a validation."""
        numbers = {name: value for name, value in metrics.items() if is_number(value)}
        if (score := numbers.get("valid_pass@1")) is not None:
            self.validation_scores.append(score)
            self.best_validation_score = max(self.best_validation_score, score)
        if not metrics["step"]:
            return
        self.steps += 1
        self.critic_only_steps += numbers.get("learning_rate") == 0
        self.has_had_signal = self.has_had_signal or self._gives_signal(numbers)
        for name, value in numbers.items():
            self.trends[name].add(value)

    def _gives_signal(self, metrics: Mapping[str, float]) -> bool:
        if metrics.get("trained_tokens") == 0:
            return False
        if "teacher_kl" in metrics:
            return True
        is_rewarded = metrics.get("reward", 0) != 0
        if self.rl.samples_per_prompt == 1:  # Every group is flat, and the critic is the baseline.
            return is_rewarded
        # `flat_groups` is of the rewards as graded, before those of cut-off replies are zeroed.
        some_are_zeroed = self.rl.cut_off == "zero" and 0 < metrics.get("cut_off", 0) < 1
        return metrics.get("flat_groups", 0) < 1 or (some_are_zeroed and is_rewarded)


class Diagnosis(NamedTuple):
    """One warning, on the report or in the log."""

    title: str
    text: str
    status: str = ""
    """The filter that finds the replies in question."""

    def __str__(self) -> str:
        return f"{self.title}. {self.text}"


def diagnose(run: Recorded, kinds: Counter[str]) -> Iterator[Diagnosis]:
    """All of a report's warnings. `kinds` counts all the run's replies."""
    history = TrainingHistory(run.config.rl)
    for metrics in [{"step": 0, "valid_pass@1": run.validation_scores.get(0)}, *run.rl_metrics]:
        history.add(metrics)
    evaluated = [line["stop_reason"] == "length" for line in run.after.samples] if run.after else []
    yield from diagnose_steps(history, statistics.fmean(evaluated or [0]))
    yield from diagnose_replies(kinds)
    yield from _diagnose_evaluations(run)


def diagnose_steps(history: TrainingHistory, cut_off_in_eval: float = 0.0) -> Iterator[Diagnosis]:
    """The gravest comes first. It takes the same time however long the run is."""
    trends = history.trends
    yield from _no_learning(history)
    entropy = trends["entropy"]
    if entropy.late < _ENTROPY_LEFT * entropy.early:
        yield Diagnosis(
            "Entropy has collapsed",
            f"It fell from {entropy.early:.2f} to {entropy.late:.2f} nats a token, so the model "
            "tries little that is new. Lower rl.learning_rate, or set rl.entropy_coef or "
            "rl.kl_coef.",
        )
    if (share := max(trends["cut_off"].late, cut_off_in_eval)) > _CUT_OFF:
        yield Diagnosis(
            "Many replies are cut off",
            f"{share:.1%} of the latest replies reach the length limit. Look whether they repeat "
            "themselves; if not, raise sampling.max_new_tokens.",
            "cut off",
        )
    share = trends["flat_groups"].late
    are_wasted = history.rl.samples_per_prompt > 1 and "teacher_kl" not in trends
    if share > _FLAT and are_wasted and history.has_had_signal:
        yield Diagnosis(
            "Most groups are flat",
            f"Lately in {share:.1%} of the groups every reply gets the same reward, which teaches "
            "nothing. Use tasks that the model sometimes solves, or raise rl.samples_per_prompt.",
        )
    yield from _divergence(history)


def diagnose_replies(kinds: Counter[str]) -> Iterator[Diagnosis]:
    """`kinds` counts the replies by their status, and by what else is notable."""
    if errors := kinds[Status.SANDBOX_ERROR]:
        yield Diagnosis(
            "The sandbox failed",
            f"{errors:,} replies could not be graded, and were left out. Run larm doctor.",
            Status.SANDBOX_ERROR,
        )
    if tables := kinds[LOOKUP_TABLE]:
        yield Diagnosis(
            "Some passing answers look like lookup tables",
            f"{tables:,} of {kinds[Status.PASSED]:,} return fixed answers for fixed inputs. "
            "That is right for some tasks, and for others means that the tests are too few.",
            LOOKUP_TABLE,
        )


def _diagnose_evaluations(run: Recorded) -> Iterator[Diagnosis]:
    if run.evaluated_step < run.last_step:
        yield Diagnosis(
            "The evaluation is out of date",
            f"It ends at step {run.evaluated_step} of {run.last_step}. Run larm eval again.",
        )
    if run.after and (seen := run.after.results.get("seen_in_training")):
        yield Diagnosis(
            "The score is inflated",
            f"The model was trained on {len(seen)} of the evaluation's tasks, or on near copies.",
        )
    evaluations = [*run.evaluations.values()]
    if evaluations and (found := differences(evaluations[0], evaluations[-1])):
        yield Diagnosis("Before and after differ in more than the model", "; ".join(found))


def _no_learning(history: TrainingHistory) -> Iterator[Diagnosis]:
    rl, reward, tests = history.rl, history.trends["reward"], history.trends["reward_tests"]
    steps = f"In {history.steps:,} step(s)"
    title = "The run has learned nothing"
    if history.critic_only_steps >= rl.steps:
        yield Diagnosis(
            title, "Every step trained only the critic. Set rl.steps above rl.critic_warmup_steps."
        )
    elif history.steps and not history.has_had_signal:
        fact = "no group had replies that differed in reward"
        if reward and not reward.mean and not tests.mean:
            fact = "every reward was 0"
        yield Diagnosis(title, f"{steps}, {fact}. {_likely_cause(history)}")
    elif tests and not tests.mean and rl.algorithm != "distill":
        yield Diagnosis(
            "The run has learned nothing from the tests",
            f"{steps}, the tests gave every reply 0, so it could learn only from rl.reward_funcs "
            f"or a teacher. {_likely_cause(history)}",
        )


def _likely_cause(history: TrainingHistory) -> str:
    trends = history.trends
    if trends["status_sandbox_error"].mean > _MOST:
        return "The sandbox failed on most replies: run larm doctor."
    mostly_pass = trends["status_passed"].mean > _MOST
    # A reply that passes although it is cut off loses its reward only by this setting.
    cut_off_matters = not mostly_pass or history.rl.cut_off != "grade"
    if cut_off_matters and (share := trends["cut_off"].mean) > _CUT_OFF:
        return (
            f"The likely cause is that {share:.1%} of the replies were cut off: "
            "raise sampling.max_new_tokens."
        )
    if mostly_pass:
        return "The model already solves these tasks: use harder ones."
    if (share := trends["status_no_code"].mean) > _MOST:
        return f"{share:.1%} of the replies hold no code: check the prompt, or run larm sft first."
    if trends["status_passed"].mean:
        return "Each task is always solved or never: raise sampling.temperature, or use others."
    return "The tasks may be too hard: use easier ones, or run larm sft first."


def _divergence(history: TrainingHistory) -> Iterator[Diagnosis]:
    reward, scores = history.trends["reward"], history.validation_scores
    if len(scores) < 2 or reward.late < reward.early + _REWARD_RISE:
        return
    starts = ((scores[0], _FALL_FROM_FIRST), (history.best_validation_score, _FALL_FROM_BEST))
    for start, fall in starts:
        if scores[-1] < start - fall:
            yield Diagnosis(
                "Training reward rises while validation falls",
                f"Reward went from {reward.early:.2f} to {reward.late:.2f}, but greedy pass@1 on "
                f"the valid split from {start:.1%} to {scores[-1]:.1%}. The model may be "
                "overfitting, or gaming the tests, though the prioritised curriculum also raises "
                "the reward. Try an earlier checkpoint or a lower rl.learning_rate.",
            )
            return


class LiveWarnings:
    """The loop's `RunObserver`. Each warning is logged once, when it first holds."""

    def __init__(self, rl: RlConfig) -> None:
        self._history = TrainingHistory(rl)
        self._kinds: Counter[str] = Counter()
        self._logged_titles: set[str] = set()

    def restore(self, run: Path) -> None:
        """Takes in the steps that the run's folder already holds, and logs nothing."""
        for kind in ("rollouts", "validation"):
            for step, path in reply_files(run, kind).items():
                try:
                    lines = read_replies(path)
                except UserError:  # Training does not need the file, so its damage stops nothing.
                    continue
                self.observe_replies(lines)
                greedy = [line for line in lines if line.get("decoding") == "greedy"]
                if step == 0 and (score := mean_score(greedy)):
                    self._history.add({"step": 0, "valid_pass@1": score[0]})
        for metrics in whole_json_lines(run / METRICS):
            if isinstance(metrics, dict) and "step" in metrics:
                self._history.add(metrics)

    def observe_replies(self, lines: Iterable[Line]) -> None:
        self._kinds.update(kind for line in lines for kind in kinds_of(line))

    def observe_metrics(self, metrics: Mapping[str, Any]) -> None:
        history = self._history
        history.add(metrics)
        of_steps = diagnose_steps(history) if history.steps >= _STEPS_BEFORE_JUDGING else ()
        for diagnosis in (*of_steps, *diagnose_replies(self._kinds)):
            if diagnosis.title not in self._logged_titles:
                self._logged_titles.add(diagnosis.title)
                logger.warning("Step %d: %s", metrics["step"], diagnosis)

    def log_remaining(self) -> None:
        """Repeats those that still hold, with the gravest as the last line."""
        holding = [*diagnose_steps(self._history), *diagnose_replies(self._kinds)]
        for diagnosis in reversed(holding):
            logger.warning("At the end: %s", diagnosis)
