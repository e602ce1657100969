"""`data.extra_valid`: more tasks to tune on, none of which is a near copy of a task in use."""

from collections.abc import Iterable, Mapping

import numpy as np

from larm.common.config import DataConfig
from larm.common.errors import UserError
from larm.common.records import Task
from larm.data.builders.base_builder import BaseDatasetBuilder
from larm.data.builders.detection import builder_for
from larm.data.entries import Dropped
from larm.data.quality import near_copies
from larm.data.task_table import TaskTable


def read(config: DataConfig) -> tuple[BaseDatasetBuilder, dict[str, TaskTable]]:
    """As a mix, so each task's id begins with its source's name."""
    try:
        builder = builder_for(DataConfig(source=config.extra_valid, verify=config.verify))
        splits = builder.build_tasks("sft")
    except UserError as error:
        raise UserError(str(error).replace("data.source", "data.extra_valid")) from None
    return builder, {split: TaskTable.of(tasks) for split, tasks in splits.items()}


def offered(builder: BaseDatasetBuilder, splits: Mapping[str, TaskTable]) -> list[Task]:
    """Tuning must not see a benchmark's test tasks, so such a source gives only its train split."""
    tasks = []
    for name, part in builder.parts.items():
        is_benchmark = part.config.benchmark or getattr(part, "used_official_splits", False)
        own = [splits["train"]] if is_benchmark else splits.values()
        found = [task for table in own for task in table.by_source().get(name, ())]
        if not found:
            raise UserError(f"data.extra_valid: {name} has no task besides a benchmark's tests.")
        tasks += found
    return tasks


def without_copies(tasks: list[Task], in_use: Iterable[TaskTable]) -> tuple[list[Task], Dropped]:
    """Of copies among `tasks`, the first stays."""
    known = np.concatenate([table.sketches() for table in in_use])
    labels = near_copies.clusters(np.concatenate([known, near_copies.sketch(tasks)]))
    taken, kept, dropped = set(labels[: len(known)]), [], []
    for task, label in zip(tasks, labels[len(known) :], strict=True):
        if task.defect:
            dropped.append((task.task_id, task.defect))
        elif label in taken:
            dropped.append((task.task_id, "extra valid task with a near copy"))
        else:
            taken.add(label)
            kept.append(task)
    return kept, dropped
