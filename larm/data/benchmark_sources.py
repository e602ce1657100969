"""Benchmarks beside a run's own data: `eval.benchmarks` scores them, and `data.decontaminate`
keeps their tasks out of training.
"""

import os
import re

from larm.common.config import DataConfig
from larm.common.errors import UserError
from larm.common.records import Task
from larm.data.builders.base_builder import BaseDatasetBuilder
from larm.data.builders.built_folder import manifest_of
from larm.data.builders.detection import builder_for, check_source, source_names
from larm.data.builders.table_builder import TableBuilder
from larm.data.quality import near_copies
from larm.data.task_table import TaskTable

_ALL_FOR_TESTING = {"train_ratio": 0.0, "valid_ratio": 0.0, "test_ratio": 1.0}


def benchmark_data(sources: list[str], shared: DataConfig) -> dict[str, DataConfig]:
    """Each source's settings, by its name. `shared` applies to all of them, as in a mix."""
    if not sources:
        return {}
    try:
        parts = builder_for(shared.model_copy(update={"source": sources})).parts.values()
        settings = dict(zip(folder_names(sources), map(_as_test_set, parts), strict=True))
        for data in settings.values():
            check_source(data)
    except UserError as error:
        raise UserError(str(error).replace("data.source", "eval.benchmarks")) from None
    return settings


def folder_names(sources: list[str]) -> list[str]:
    """A different name for each source, which also suits a folder and a tracker's metric."""
    names = [re.sub(r"[^\w.-]", "_", name).strip(".") or "data" for name in source_names(sources)]
    if len({name.lower() for name in names}) < len(names):
        return [f"{name}-{number}" for number, name in enumerate(names, 1)]
    return names


def _as_test_set(builder: BaseDatasetBuilder) -> DataConfig:
    """A source with splits of its own gives its test split. Any other is scored whole."""
    if builder.makes_its_own_rows or manifest_of(builder):
        return builder.config
    return builder.config.model_copy(update=_ALL_FOR_TESTING)


def overlaps(train: TaskTable, builder: BaseDatasetBuilder, entries: list[str]) -> list[str]:
    """For each task the reason to drop it, which is empty for those that stay."""
    sketches, reasons = train.sketches(), [""] * len(train)
    for entry in entries:
        name, _, source = entry.partition(":")
        benchmark, tasks = _benchmark(name, source)
        copies = near_copies.overlaps(sketches, near_copies.sketch(tasks))
        lineage = getattr(benchmark, "LINEAGE", "")
        by_id = {_number(task.task_id): index for index, task in enumerate(tasks)}
        kin = {
            key for key, part in builder.parts.items() if getattr(part, "LINEAGE", "") == lineage
        }
        pairs = zip(train.column("mix_source"), train.column("task_id"), strict=True)
        for index, (origin, task_id) in enumerate(pairs if lineage else ()):
            if origin in kin and _number(task_id) in by_id:
                copies[index] = by_id[_number(task_id)]
        for index, other in copies.items():
            reasons[index] = f"overlaps {name}: {tasks[other].task_id}"
    return reasons


def _number(task_id: str) -> str:
    """One lineage writes the same task's id as 2 or as `Mbpp/2`."""
    return task_id.rpartition("/")[2]


def _benchmark(name: str, source: str) -> tuple[BaseDatasetBuilder, list[Task]]:
    """All of its tasks, or only its test split where it has an official one."""
    if not source and os.path.isfile(name):
        raise UserError(f"data.decontaminate: name the file's benchmark too, as in mbpp:{name}.")
    try:
        config = DataConfig(name=name, source=source) if source else DataConfig(name=name)
        builder = builder_for(config)
        if isinstance(builder, TableBuilder):
            builder.splits_to_read = ["test"]
        splits = builder.build_tasks("rl")
    except UserError as error:
        hint = f"data.decontaminate={name}:<file>"
        raise UserError(str(error).replace("data.source", hint)) from None
    if getattr(builder, "used_official_splits", False):
        return builder, list(splits["test"])
    return builder, [task for tasks in splits.values() for task in tasks]
