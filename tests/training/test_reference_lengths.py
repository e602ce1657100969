"""RL's warning that the tasks' references do not fit in a reply."""

import re

import pytest

from benchmarks.random_models import make_tokenizer
from larm.commands.dry_run import dry_run
from larm.commands.rl import warn_of_long_references
from larm.common.records import Task
from larm.data.task_table import TaskTable
from larm.models.chat import Chat
from tests.support import configured

TOKENIZER = make_tokenizer()
# The tokenizer has never seen a run of tildes, so each is one token.
FENCES = len(TOKENIZER("```python\n~\n```", add_special_tokens=False)["input_ids"]) - 1


def tasks_of(lengths):
    solutions = ["~" * (length - FENCES) for length in lengths]
    return TaskTable.of(Task(f"{n}", "", "", solution) for n, solution in enumerate(solutions))


@pytest.mark.parametrize(
    ("limit", "too_long", "enough", "fit"), [(140, 60, 195, 95), (199, 1, 200, 100)]
)
def test_the_count_and_the_limit_that_would_do(log, limit, too_long, enough, fit):
    warn_of_long_references(tasks_of([*range(101, 201), 0, 0]), Chat(TOKENIZER), limit, seed=0)
    assert log.messages[-1].startswith(f"{too_long} of 100 reference solutions are longer")
    assert f"sampling.max_new_tokens={enough} would fit {fit} of the 100" in log.text


def test_one_huge_reference_does_not_decide_the_limit(log):
    warn_of_long_references(tasks_of([*[50] * 98, 150, 9000]), Chat(TOKENIZER), 100, seed=0)
    assert "sampling.max_new_tokens=400 would fit 99 of the 100" in log.text


@pytest.mark.parametrize("lengths", [[50, 100], [0, 0]], ids=["all fit", "no references"])
def test_nothing_is_said_where_none_is_too_long(log, lengths):
    warn_of_long_references(tasks_of(lengths), Chat(TOKENIZER), 100, seed=0)
    assert not log.messages


def test_many_tasks_are_sampled_evenly_and_alike_each_time(log):
    tasks = tasks_of([20] * 7500 + [40] * 2500)
    for _ in range(2):
        warn_of_long_references(tasks, Chat(TOKENIZER), 30, seed=0)
    (message,) = set(log.messages)
    found = re.match(r"(\d+) of 2000 reference solutions \(a sample of the 10000 ", message)
    assert int(found[1]) == pytest.approx(500, abs=60)


@pytest.mark.parametrize("command", ["rl", "eval"])
def test_only_rls_dry_run_warns(words, tmp_path, log, command):
    dry_run(configured(*words, output_dir=tmp_path / "run"), command)
    assert ("longer than RL's limit of 8 tokens" in log.text) == (command == "rl")
