from dataclasses import replace

import pytest

from benchmarks.common import all_tasks
from benchmarks.random_models import starter_rows
from larm.common.config import SPLITS, DataConfig
from larm.common.errors import UserError
from larm.common.records import Signature, Task
from larm.data.builders.base_builder import Entry
from larm.data.builders.detection import builder_for
from larm.data.builders.starter_builder import STARTER_TASKS
from larm.data.preparation import prepare
from larm.data.quality import near_copies
from larm.data.quality.splitting import split_entries
from tests.support import write_lines

ORIGINAL = Task(
    "original",
    "Given a list of integers, return the length of the longest run of equal neighbours in it.",
    "def test_a(): assert longest_run([1, 1, 2]) == 2\n"
    "def test_b():\n    assert longest_run([4, 7, 7, 7]) == 3\n    assert longest_run([9]) == 1",
    "def longest_run(xs):\n    return max(len(list(g)) for _, g in itertools.groupby(xs))",
    test_info=(Signature("longest_run"),),
)
COPY = Task(
    "copy",
    "You get a list of integers. Find the length of the longest run of equal neighbours.",
    ORIGINAL.test.replace("longest_run", "max_streak"),
    ORIGINAL.solution.replace("longest_run", "max_streak").replace("xs", "numbers"),
    test_info=(Signature("max_streak"),),
)


def split_of(source, **settings):
    splits = builder_for(DataConfig(source=str(source), **settings)).build_tasks("rl")
    return {task.task_id: split for split in SPLITS for task in splits[split]}


def test_a_renamed_and_reworded_copy_is_caught():
    tasks = [*all_tasks(STARTER_TASKS)[:100], COPY]
    assert near_copies.overlaps(near_copies.sketch(tasks), near_copies.sketch([ORIGINAL])) == {
        100: 0
    }


@pytest.mark.parametrize("other", [COPY, replace(ORIGINAL, test="", solution="")])
def test_copies_share_a_split_whatever_the_split_seed(other):
    entries = [Entry(ORIGINAL), Entry(other)]
    splits = [split_entries(entries, DataConfig(split_seed=n))[0] for n in range(40)]
    sizes = {tuple(map(len, each.values())) for each in splits}
    assert sizes == {(2, 0, 0), (0, 2, 0), (0, 0, 2)}


def test_a_split_follows_from_content_not_from_order_or_filters(tmp_path):
    whole = split_of(STARTER_TASKS)
    assert split_of(write_lines(tmp_path / "t.jsonl", starter_rows()[::-1])) == whole
    assert split_of(STARTER_TASKS, difficulties=["easy"]).items() < whole.items()
    assert split_of(STARTER_TASKS, split_seed=1) != whole
    assert [*whole.values()].count("train") / len(whole) == pytest.approx(0.7, abs=0.07)


def test_real_twins_stay_together(real_data):
    splits = split_of(real_data / "kodcode/demo-232.json")
    assert len(splits) == 232
    assert len({(task_id[:-2], split) for task_id, split in splits.items()}) == 123


def test_mbpp_plus_is_removed_from_mbpps_training_split(real_data, sandbox):
    config = DataConfig(
        name="mbpp",
        source=str(real_data / "mbpp/mbpp.jsonl"),
        decontaminate=[f"mbppplus:{real_data}/mbpp/MbppPlus.jsonl.gz"],
        verify=False,
    )
    prepared = prepare(builder_for(config), "rl", sandbox)
    removed = {task_id for task_id, reason in prepared.dropped if reason.startswith("overlaps")}
    in_plus = {task.task_id for task in all_tasks(real_data / "mbpp/MbppPlus.jsonl.gz")}
    assert len(removed & in_plus) == 108
    assert not in_plus & {task.task_id for task in prepared.splits["train"]}
    assert len(prepared.splits["train"]) == 374 - len(removed) >= 250


def test_a_benchmarks_file_without_its_name_is_refused(task_file, sandbox):
    config = DataConfig(source=str(task_file), decontaminate=[str(task_file)])
    with pytest.raises(UserError, match=f"as in mbpp:{task_file}"):
        prepare(builder_for(config), "rl", sandbox, ["train"])
