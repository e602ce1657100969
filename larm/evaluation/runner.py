"""`larm eval`: samples replies to a split's tasks, grades them, and reports pass@k."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rich.table import Table

from larm import __version__
from larm.common.config import Config, SamplingConfig
from larm.common.errors import SandboxError
from larm.common.logging import Progress, console, logger
from larm.common.records import Group, Task
from larm.common.seeds import derive_seed
from larm.common.text_files import write_json, write_json_lines
from larm.data import duplicates
from larm.data.preparation import fixed_sample
from larm.evaluation.statistics import mean_interval, pass_at_k
from larm.models import provenance
from larm.models.loading import load_model
from larm.models.stage import Stage, open_stage

FORMAT_VERSION = 1


def evaluate(config: Config) -> dict[str, Any]:
    with open_stage(config, "eval") as stage:
        settings, hardware = config.eval, stage.hardware
        stage.sandbox.check()
        prepared = stage.tasks("rl", [settings.split], settings.limit)
        tasks = fixed_sample(prepared.require(settings.split), settings.limit)
        seen = hardware.from_main(lambda: _seen_in_training(stage, tasks))
        model = load_model(stage.source, hardware.dtype).to(hardware.device)
        if hardware.is_main:
            stage.run.start()

        sampled = sample_and_grade(
            stage, model, tasks, config.sampling, settings.samples, "Sampling"
        )
        ks = settings.k or [2**n for n in range(settings.samples.bit_length())] + [settings.samples]
        results: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "tasks": len(task_scores(sampled)),
        }
        for k in sorted({1, *ks}):
            results |= _with_interval(f"pass@{k}", sampled, k)
        files = {"samples.jsonl": sampled}
        if settings.greedy and config.sampling.temperature:
            files["greedy_samples.jsonl"] = greedy = grade_greedily(stage, model, tasks, "Greedy")
            results |= _with_interval("greedy_pass@1", greedy, 1)
        statuses = Counter(
            each.verdict.status.value for group in sampled for each in group.rollouts
        )
        results |= {
            "decoding": "sampled" if config.sampling.temperature else "greedy",
            "samples_per_task": settings.samples,
            "statuses": dict(statuses.most_common()),
            "dropped": dict(prepared.reasons()),
            "seen_in_training": seen,
            "model": stage.source.name,
            "split": settings.split,
            "larm": __version__,
        }
        if hardware.is_main:
            for name, groups in files.items():
                write_json_lines(
                    stage.run.path / name, (row for g in groups for row in sample_rows(g))
                )
            write_json(stage.run.path / "results.json", results)
            stage.run.finish()
    _print(results)
    return results


def sample_and_grade(
    stage: Stage,
    model: Any,
    tasks: Sequence[Task],
    sampling: SamplingConfig,
    samples: int,
    title: str,
) -> list[Group]:
    interaction = stage.interaction(model, sampling)
    seeds = [derive_seed(stage.config.seed, "eval", task.task_id) for task in tasks]
    with Progress(title, len(stage.hardware.my_share(tasks)) * samples) as progress:
        return stage.roll_out(interaction, tasks, seeds, samples, on_reply=progress.advance)


def grade_greedily(stage: Stage, model: Any, tasks: Sequence[Task], title: str) -> list[Group]:
    greedy = stage.config.sampling.model_copy(update={"temperature": 0.0})
    return sample_and_grade(stage, model, tasks, greedy, 1, title)


def task_scores(groups: Sequence[Group], k: int = 1) -> list[float]:
    """Samples that the sandbox failed on count neither way."""
    graded = [
        [each.verdict.passed for each in g.rollouts if each.reward is not None] for g in groups
    ]
    scores = [pass_at_k(len(each), sum(each), min(k, len(each))) for each in graded if each]
    if not scores:
        raise SandboxError(f"No reply could be graded: {groups[0].rollouts[0].verdict.detail}")
    return scores


def sample_rows(group: Group) -> list[dict[str, Any]]:
    return [
        {
            "task_id": group.task.task_id,
            "completion": rollout.completion.text,
            **rollout.verdict.to_json(),
            "stop_reason": rollout.completion.stop_reason,
            "completion_tokens": len(rollout.completion.token_ids),
        }
        for rollout in group.rollouts
    ]


def _with_interval(name: str, groups: Sequence[Group], k: int) -> dict[str, Any]:
    scores = task_scores(groups, k)
    interval = mean_interval(scores, len(groups[0].rollouts))
    return {name: statistics.fmean(scores), f"{name}_interval": list(interval)}


def _seen_in_training(stage: Stage, tasks: Sequence[Task]) -> list[str]:
    trained_on = provenance.trained_on(stage.source.name)
    found = duplicates.overlaps(duplicates.sketch(tasks), trained_on) if len(trained_on) else {}
    seen = [tasks[index].task_id for index in found]
    if seen:
        logger.warning(
            "This model was trained on %d of these %d tasks, or on near copies, "
            "so its score is inflated: %s",
            *(len(seen), len(tasks), ", ".join(seen[:10])),
        )
    return seen


def _print(results: dict[str, Any]) -> None:
    table = Table(
        "Decoding",
        "Metric",
        "Score",
        "95% interval",
        title=f"{results['tasks']} {results['split']} tasks",
    )
    for name, score in results.items():
        if "pass@" in name and not name.endswith("_interval"):
            low, high = results[f"{name}_interval"]
            decoding = "greedy" if name.startswith("greedy_") else results["decoding"]
            table.add_row(
                decoding, name.removeprefix("greedy_"), f"{score:.1%}", f"{low:.1%} to {high:.1%}"
            )
    console().print(table)
