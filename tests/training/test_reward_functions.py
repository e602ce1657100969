import copy
import json
import math
import pickle
import statistics

import pytest

from benchmarks.random_models import starter_rows
from larm.commands.data import build_data
from larm.commands.rl import train_rl
from larm.common.errors import UserError
from larm.common.records import Completion, Group, Rollout, Status, Task, Turn, Verdict
from larm.common.registry import registry
from larm.data.builders.detection import builder_for
from larm.data.builders.kodcode_builder import KodCodeBuilder
from larm.data.task_rows import all_columns
from larm.data.task_table import TaskTable
from larm.reporting.report import write_report
from larm.training.algorithms.custom import CustomAdvantages
from larm.training.reward_functions import ChatText, RewardFunctions, load_reward_functions
from larm.training.rewards import training_rewards
from tests.support import configured, read_lines, write_lines
from tests.training import own_functions
from tests.training.toy import TOY

FILE = own_functions.__file__
TASK = Task("task-7", "Add.", "")


def group_of(*texts, test_rewards=(1.0, 0.0), stop_reason="eos"):
    turns = [
        Turn(Completion((1,), (0.0,), text, stop_reason), Verdict(Status.FAILED)) for text in texts
    ]
    rollouts = [Rollout((turn,), each) for turn, each in zip(turns, test_rewards, strict=True)]
    return Group(TASK, (), tuple(rollouts))


def rewarded(group, *words, system=None):
    rl = configured(*words).rl
    return RewardFunctions(load_reward_functions(rl, {}), TaskTable.of([TASK]), system, rl).add_to(
        [group], 0
    )[0]


def function_in(folder, body):
    (folder / "mine.py").write_text(f"def mine(completions, **kwargs):\n    {body}\n")
    return f"rl.reward_funcs={folder}/mine.py:mine"


def test_each_part_is_weighted_added_and_recorded(words, tmp_path):
    rows = starter_rows(24)
    for number, row in enumerate(rows[::2]):
        row["Bonus"] = {"points": number + 1}
    points = {row["question_id"]: row.get("Bonus", {}).get("points") for row in rows}
    tasks = write_lines(tmp_path / "tasks.jsonl", rows)
    build_data(configured("data.verify=false", f"data.source={tasks}", output_dir=tmp_path / "d"))
    names = ("tokens", "characters", "characters_of_messages", "bonus", "passed")
    words += [*TOY, f"data.source={tmp_path}/d", "rl.reward_weights=[-0.5, 2, 0, 10, 0]"]
    words += ["rl.reward_funcs=" + ",".join(f"{FILE}:{name}" for name in names)]
    run = tmp_path / "run"
    train_rl(configured(*words, "rl.prompts_per_step=8", output_dir=run))

    for metrics in read_lines(run / "metrics.jsonl"):
        lines = read_lines(run / f"rollouts/step-{metrics['step']:06d}.jsonl")
        for line in lines:
            size, bonus = len(line["completion"]), points[line["task_id"]]
            expected = [line["completion_tokens"], size, size, bonus, line["passed"]]
            assert [line[f"reward_{name}"] for name in names] == expected
            assert line["reward_tests"] == line["passed"] and line["logged_kind"] == "plain"
            total = line["passed"] - expected[0] / 2 + 2 * size + 10 * (bonus or 0)
            assert line["reward"] == pytest.approx(total)
        for key in ("reward", "reward_tests", "reward_bonus"):
            values = [line[key] for line in lines if line[key] is not None]
            assert metrics[key] == pytest.approx(statistics.fmean(values))
        assert metrics["logged_step"] == metrics["step"] - 1
    assert all(x["reward"] == x["passed"] for x in read_lines(run / "validation/step-000002.jsonl"))
    watched = [x for x in read_lines(run / "validation/step-000002.jsonl") if "values" in x]
    for line in watched:
        bonus, size = points[line["task_id"]] or 0, len(line["completion"])
        total = line["passed"] - line["completion_tokens"] / 2 + 2 * size + 10 * bonus
        assert line["training_reward"] == pytest.approx(total)
    page = write_report(run).read_text()
    assert watched and "the tests' part alone" not in page
    assert "Reward part: bonus" in page and "Its parts before weighting: tests" in page


@pytest.mark.parametrize("is_reversed", [False, True], ids=["ppo", "own advantage"])
def test_the_model_follows_a_users_functions(words, tmp_path, is_reversed):
    words += ["rl.learning_rate=1e-2", "sampling.max_new_tokens=2", "rl.validate_every=0"]
    words += ["rl.steps=35", "rl.reward_funcs=tests.training.own_functions:begins_early"]
    if is_reversed:
        words += [f"rl.algorithm={FILE}:reinforce_the_worst", "rl.reward_weights=-1"]
    train_rl(configured(*words, output_dir=tmp_path))
    shares = [line["reward_begins_early"] for line in read_lines(tmp_path / "metrics.jsonl")]
    assert shares[0] < 0.5 and statistics.fmean(shares[-5:]) > 0.8


@pytest.mark.parametrize(("cut_off", "earned"), [("grade", 1), ("zero", 0), ("skip", None)])
def test_the_critic_is_set_against_what_a_cut_off_reply_earns(words, tmp_path, cut_off, earned):
    train_rl(configured(*words, *TOY, "rl.steps=1", f"rl.cut_off={cut_off}", output_dir=tmp_path))
    lines = read_lines(tmp_path / "validation/step-000000.jsonl")
    passing = [x for x in lines if "values" in x and x["passed"] and x["stop_reason"] == "length"]
    assert {line["training_reward"] for line in passing} == {earned}


def test_a_function_that_fails_only_in_validation_costs_only_the_pictures(words, tmp_path, log):
    function = function_in(
        tmp_path, "return [1 / ('Add two.' not in text) for text in kwargs['prompts']]"
    )
    row = {"task_id": "extra", "prompt": "Add two.", "solution": "f = 1", "test": "assert f == 1"}
    extra = write_lines(tmp_path / "extra.jsonl", [row])
    words += [*TOY, function, f"data.extra_valid={extra}", "rl.steps=1", "rl.watched_tasks=9"]
    train_rl(configured(*words, output_dir=tmp_path / "run"))
    assert "no pictures of the critic. The reward function mine failed" in log.text
    assert "The critic against reality" not in write_report(tmp_path / "run").read_text()


def test_a_function_that_raises_stops_the_run_and_spares_its_checkpoints(words, tmp_path):
    words += [*TOY, "rl.steps=4", "rl.save_every=1", f"rl.reward_funcs={FILE}:breaks_in_step_3"]
    cause = r"breaks_in_step_3 failed on the task \S+: it raised ZeroDivision.*own_functions.py, l"
    for _ in ("at first", "when continued"):
        with pytest.raises(UserError, match=cause):
            train_rl(configured(*words, output_dir=tmp_path))
        assert sorted(each.name[-1] for each in (tmp_path / "checkpoints").iterdir()) == ["1", "2"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [0, float('nan')]", "returned NaN"),
        ("return [0, float('-inf')]", "returned -inf"),
        ("return [0]", "returned 1 values, not 2"),
        ("return [0, '1']", "returned '1', not a finite number"),
        ("return [[0], [1]]", r"returned \[0\]"),
        ("return {0: 1, 1: 1}", "returned .* not a list"),
        ("return 0.5", "returned 0.5, not a list"),
        ("pass", "returned None, not a list"),
        ("raise SystemExit(0)", "raised SystemExit"),
    ],
)
def test_a_doubtful_result_names_the_function_and_the_task(tmp_path, body, message):
    with pytest.raises(UserError, match=f"mine failed on the task task-7: it {message}"):
        rewarded(group_of("a", "b"), function_in(tmp_path, body))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([f"rl.reward_funcs={FILE}:bonus"], "missing a required argument: 'Bonus'"),
        ([f"rl.reward_funcs={FILE}:nope"], "defines no nope"),
        ([f"rl.reward_funcs={FILE}:np"], "is not a function"),
        ([f"rl.reward_funcs={FILE}"], "as FILE.py:NAME"),
        (["rl.reward_funcs=nowhere.py:f"], "there is no file nowhere.py"),
        (["rl.reward_funcs=a.py:f,b.py:f"], "two rewards are named f"),
    ],
)
def test_a_mistake_in_naming_a_function(words, message):
    with pytest.raises(UserError, match=message):
        rewarded(group_of("a", "b"), *words)


def test_files_of_one_name_are_told_apart(tmp_path):
    references = []
    for number, name in enumerate(["a/rewards.py", "b/rewards.py", "c/random.py", "d/my-own.py"]):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(f"f{number} = lambda prompts: [{10**number}] * len(prompts)")
        references.append(f"{tmp_path / name}:f{number}")
    group = rewarded(group_of("a", "b"), f"rl.reward_funcs={','.join(references)}")
    assert [each.reward for each in group.rollouts] == [1112, 1111]


def test_trls_own_functions_work():
    group = group_of("<think>Hm.</think>x", "", test_rewards=(0, 0))
    group = rewarded(group, "rl.reward_funcs=trl.rewards:think_format_reward")
    assert [each.reward for each in group.rollouts] == [1, 0]


def test_a_reply_that_the_sandbox_failed_on_gets_no_reward():
    group = group_of("aa", "bbb", test_rewards=(None, 1))
    group = rewarded(group, f"rl.reward_funcs={FILE}:characters")
    assert [each.reward for each in group.rollouts] == [None, 4]


def test_failing_a_cut_off_reply_keeps_its_penalty():
    words = [f"rl.reward_funcs={FILE}:characters", "rl.reward_weights=-1", "rl.cut_off=zero"]
    group = rewarded(group_of("aa", "bbb", stop_reason="length"), *words)
    assert training_rewards(group, configured(*words).rl) == [-2, -3]


@pytest.mark.parametrize(
    "text",
    [
        'c[0]["content"] if isinstance(c[0], dict) else c[0]',
        'c[0]["content"] if "content" in c[0] else ""',
    ],
)
def test_a_function_that_looks_at_the_form_gets_the_whole_reply(tmp_path, text):
    setting = function_in(tmp_path, f"return [len({text}) for c in completions]")
    assert [each.custom_reward for each in rewarded(group_of("abc", ""), setting).rollouts] == [
        3,
        0,
    ]


def test_a_function_that_loops_over_messages_is_told_the_setting(tmp_path):
    setting = function_in(
        tmp_path, 'return [sum(len(m["content"]) for m in c) for c in completions]'
    )
    with pytest.raises(UserError, match=r"set rl\.reward_messages=true"):
        rewarded(group_of("abc", "d"), setting)
    group = rewarded(group_of("abc", "d"), setting, "rl.reward_messages=true")
    assert [each.custom_reward for each in group.rollouts] == [3, 1]


def test_a_builders_rl_columns_reach_the_built_folder(task_file, tmp_path, monkeypatch):
    class Mine(KodCodeBuilder):
        def _build_rl_datasets(self):
            return super()._build_rl_datasets().map(lambda row: {"budget": 7})

        def _build_sft_datasets(self):
            return super()._build_sft_datasets().map(lambda row: {"difficulty": "new"})

    monkeypatch.setitem(registry.users, "mine", Mine)
    words = ["data.name=mine", "data.verify=false", f"data.source={task_file}"]
    build_data(configured(*words, output_dir=tmp_path))
    tasks = builder_for(configured(f"data.source={tmp_path}").data).build_tasks("rl")["train"]
    assert {(row["budget"], row["difficulty"]) for row in map(all_columns, tasks)} == {(7, "new")}


def test_a_prompt_reads_as_text_and_as_messages():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Add."}]
    made = ChatText.of(messages, "Add.")
    for text in (made, copy.deepcopy(made), pickle.loads(pickle.dumps(made))):
        assert [text, text[0], text[-1], text[2], text[1:3]] == ["Add.", "A", ".", "d", "dd"]
        assert [text[0]["role"], text[-1].get("content")] == ["system", "Add."]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rewards: rewards[1:], "returned 1 values"),
        (lambda rewards: [math.nan, 0], "returned NaN"),
        (lambda rewards: [None, 0], "returned None"),
        (lambda rewards: rewards.mean(), "raised AttributeError"),
    ],
)
def test_a_doubtful_advantage_names_the_function_and_the_task(function, message, monkeypatch):
    monkeypatch.setattr(own_functions, "mine", function, raising=False)
    algorithm = CustomAdvantages(configured(f"rl.algorithm={own_functions.__name__}:mine").rl)
    with pytest.raises(UserError, match=f"mine failed on the task task-7: it {message}"):
        algorithm.samples([group_of("a", "b")], None)


def test_functions_from_python_are_named_weighted_and_needed_to_continue(words, tmp_path, log):
    def tests(completions):
        return [2] * len(completions)

    words += [*TOY, "rl.validate_every=0", "rl.reward_weights=10,100", f"output_dir={tmp_path}"]
    train_rl(configured(*words), [tests, lambda completions: [3] * len(completions)])
    step = read_lines(tmp_path / "metrics.jsonl")[0]
    assert (step["reward_tests_2"], step["reward_lambda"]) == (2, 3)
    assert step["reward"] == pytest.approx(step["reward_tests"] + 320)
    with pytest.raises(UserError, match="Pass the reward function tests_2"):
        train_rl(configured(str(tmp_path / "config.yaml"), "rl.steps=3"))
    train_rl(configured(*words, "rl.steps=3"), [tests, lambda completions: [4] * len(completions)])
    assert "Your code or teacher has changed" in log.text and "lambda" in log.text


def test_on_step_ends_a_run_that_can_then_be_continued(words, tmp_path):
    config, seen = configured(*words, *TOY, "rl.steps=4", output_dir=tmp_path), []
    train_rl(config, on_step=lambda metrics: metrics["step"] == 1)
    assert json.loads((tmp_path / "final/larm.json").read_text())["step"] == 1
    with pytest.raises(ZeroDivisionError):
        train_rl(config, on_step=lambda metrics: 1 / 0)
    train_rl(config, on_step=seen.append)
    assert [metrics["step"] for metrics in seen] == [3, 4]
    assert [line["step"] for line in read_lines(tmp_path / "metrics.jsonl")] == [1, 2, 3, 4]


def test_each_function_needs_one_weight():
    with pytest.raises(UserError, match=r"has 2 entries, but rl\.reward_funcs has 1"):
        train_rl(configured("rl.reward_weights=1,2"), [len])
