"""`larm eval` on benchmarks: their prompts, their scores' lines and their folders."""

import json

import pytest

from benchmarks.common import all_tasks
from benchmarks.random_models import CHAT_TEMPLATE, make_tokenizer
from benchmarks.stand_in import Refusal, running
from larm.commands.compare import compare_folders
from larm.commands.evaluate import evaluate
from larm.commands.rl import train_rl
from larm.commands.settings import benchmark_configs, evaluation_config
from larm.common.errors import UserError
from larm.evaluation.benchmark_prompts import posed
from larm.models.chat import Chat
from larm.reporting.recorded import Recorded
from larm.reporting.report import write_report
from larm.runtime.run_folder import RunFolder
from tests.evaluation import made_up
from tests.support import configured, read_lines, run_forked, write_lines

ASK = "Please provide a self-contained Python script that solves the following problem in a markdown code block:"  # noqa: E501


@pytest.fixture
def files(tmp_path):
    plus = write_lines(tmp_path / "plus.jsonl", [made_up.humaneval_plus_on_the_hub()])
    return plus, write_lines(tmp_path / "mbpp.jsonl", [made_up.mbpp()])


@pytest.fixture
def server(tiny_model):
    def answer(path, body, headers):
        message = {"content": f"```python\n{made_up.HALVE_UNLESS_NEGATIVE}\n```"}
        return {"choices": [{"message": message, "finish_reason": server.ending}]}

    with running(tiny_model) as server:
        server.before, server.ending = answer, "stop"
        server.words = ["model=theirs", "sampling.engine=openai", f"sampling.url={server.url}"]
        yield server


def asked(row, tmp_path, template=CHAT_TEMPLATE):
    (task,) = all_tasks(write_lines(tmp_path / "one.jsonl", [row]))
    chat = Chat(make_tokenizer(template))
    task = posed(task, chat)
    return chat.show(task.chat), task.stop_strings


def test_a_chat_model_gets_the_official_prompts(tmp_path):
    shown, stops = asked(made_up.humaneval(), tmp_path)
    assert f"<|user|>{ASK}\n```python\n{made_up.GIVEN}```<|end|>" in shown and not stops
    plus = made_up.mbpp_plus_on_the_hub("halve", made_up.HALVE, [[4]], [2])
    docstring = '"""\nWrite a function to halve a number. \nassert halve(4) == 2\n"""'
    assert f"{ASK}\n```python\n{docstring}\n```<|end|>" in asked(plus, tmp_path)[0]
    assert "these tests:\n\nassert halve(4) == 2\nassert" in asked(made_up.mbpp(), tmp_path)[0]


def test_a_model_with_no_template_continues_the_given_code(tmp_path):
    shown, stops = asked(made_up.humaneval(), tmp_path, template=None)
    assert shown == f"<|bos|>{made_up.GIVEN}" and "\ndef " in stops


def test_livecodebenchs_system_message_joins_the_question_where_a_template_refuses_it(tmp_path):
    row = made_up.livecodebench([("1", "1")])
    assert "<|system|>You are an expert" in asked(row, tmp_path)[0]
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}"
    shown, _ = asked(row, tmp_path, refusal + CHAT_TEMPLATE)
    assert "<|user|>You are an expert" in shown and "### Question:\nPrint the number" in shown


def test_several_benchmarks_get_a_line_and_a_folder_each(server, files, tmp_path, capsys):
    out, named = tmp_path / "out", "eval.benchmarks=[{},{}]".format(*files)
    evaluate(evaluation_config([*server.words, named, f"output_dir={out}"]))
    results = json.loads((out / "results.json").read_text())
    plus, mbpp = results["benchmarks"]["plus"], results["benchmarks"]["mbpp"]
    assert "tasks" not in results  # The default data was not asked for.
    assert (plus["benchmark"], plus["pass@1"], plus["base_tests"]["pass@1"]) == ("HumanEval+", 0, 1)
    assert (mbpp["benchmark"], mbpp["pass@1"], "base_tests" in mbpp) == ("MBPP", 1, False)
    assert (plus["protocol"]["harness"], plus["protocol"]["case_seconds"]) == ("EvalPlus", 4)
    assert plus == json.loads((out / "benchmarks/plus/results.json").read_text())
    assert server.requests[-1][1]["messages"][-1]["content"].startswith("You are an expert")
    rows = [line.split("│")[1:4] for line in capsys.readouterr().out.splitlines() if "│" in line]
    scores = [(name.strip(), score.split()[0]) for name, _, score in rows]
    assert scores == [("plus", "0.0%"), ("base tests", "100.0%"), ("mbpp", "100.0%")]
    with pytest.raises(UserError, match="benchmarks/plus"):
        compare_folders(out, out)


def test_a_stopped_command_does_not_pay_again_for_a_finished_benchmark(server, files, tmp_path):
    named, answer = "eval.benchmarks={},{}".format(*files), server.before
    config = evaluation_config([*server.words, named, f"output_dir={tmp_path}/out"])

    def refuse_the_second(path, body, headers):
        if "expert" in json.dumps(body):
            raise Refusal(402, "Out of credit")
        return answer(path, body, headers)

    server.before = refuse_the_second
    with pytest.raises(Exception, match="Out of credit"):
        evaluate(config)
    server.before = answer
    server.requests.clear()
    assert [*evaluate(config)["benchmarks"]] == ["plus", "mbpp"]
    # Only the two probes, of the sampled and the greedy settings, use one of its prompts.
    assert [body["seed"] for _, body in server.requests if "Half of n" in json.dumps(body)] == [
        0,
        0,
    ]


def test_a_missing_benchmark_is_named_before_anything_is_paid_for(server, files, tmp_path):
    named = f"eval.benchmarks={files[0]},{tmp_path}/gone.jsonl"
    with pytest.raises(UserError, match=r"eval\.benchmarks: there is no file"):
        evaluate(evaluation_config([*server.words, named, f"output_dir={tmp_path}/out"]))
    assert not server.requests


def test_the_scores_line_counts_cut_off_replies(server, files, tmp_path, capsys):
    server.ending = "length"
    words = [f"data.source={files[1]}", "sampling.max_new_tokens=20", "eval.samples=2"]
    results = evaluate(evaluation_config([*server.words, *words, f"output_dir={tmp_path}/out"]))
    assert (results["cut_off"], results["greedy_cut_off"]) == (2, 1)
    line = next(line for line in capsys.readouterr().out.splitlines() if "pass@1" in line)
    assert "%" in line and "2 of 2" in line


def test_an_instruction_of_the_users_replaces_the_official_prompt(server, files, tmp_path):
    words = [f"data.source={files[0]}", "data.instruction=Do it.", f"output_dir={tmp_path}/out"]
    results = evaluate(evaluation_config([*server.words, *words]))
    assert server.requests[-1][1]["messages"][-1]["content"].startswith("Do it.")
    assert "official" not in results["protocol"]["prompt"]


def test_no_task_is_dropped_for_its_length(tiny_model, tmp_path):
    """The model's context has 1,024 tokens."""
    rows = [made_up.humaneval(task_id=f"HumanEval/{n}") for n in range(2)]
    rows[1]["prompt"] = "# la\n" * 1000 + made_up.GIVEN
    words = [f"data.source={write_lines(tmp_path / 'long.jsonl', rows)}", "eval.samples=1"]
    results = evaluate(configured(*words, model=tiny_model, output_dir=tmp_path / "out"))
    assert (results["tasks"], results["dropped"]) == (2, {})
    lines = {line["task_id"]: line for line in read_lines(tmp_path / "out/samples.jsonl")}
    assert (lines["HumanEval/1"]["completion"], lines["HumanEval/1"]["stop_reason"]) == (
        "",
        "length",
    )


def test_a_runs_own_evaluation_stays_its_own(words, files, tmp_path):
    run = tmp_path / "run"
    train_rl(
        configured(*words, "rl.steps=1", "eval.max_new_tokens=12", "eval.limit=2", output_dir=run)
    )
    for naming in (f"data.source={files[0]}", f"eval.benchmarks={files[1]}"):
        evaluate(evaluation_config([str(run), naming, "eval.samples=1"]))
    assert not (run / "eval").exists()
    for name in ("plus", "mbpp"):
        results = json.loads((run / f"benchmarks/{name}/results.json").read_text())
        assert (results["decoding"]["max_new_tokens"], len(results["curve"])) == (12, 2)
    assert evaluate(evaluation_config([str(run)]))["decoding"]["max_new_tokens"] == 12
    assert json.loads((run / "eval/results.json").read_text())["split"] == "train"


def test_a_recipes_limit_is_for_its_data_and_a_typed_one_for_all(files):
    def limit(*words):
        config = evaluation_config([*words, f"eval.benchmarks={files[0]}"])
        return benchmark_configs(config)["plus"].evaluation_sampling.token_limit

    assert limit() == limit("configs/kodcode-cpu.yaml") == 32_768
    assert limit("configs/kodcode-cpu.yaml", "sampling.max_new_tokens=99") == 99
    on_other_data = evaluation_config(["configs/kodcode-cpu.yaml", "data.name=humaneval"])
    assert on_other_data.evaluation_sampling.token_limit == 32_768


@pytest.mark.parametrize(
    ("stored", "typed", "own_limit", "benchmarks_limit"),
    [
        ([], [], 8, 32_768),
        ([], ["eval.max_new_tokens=50"], 50, 50),
        (["eval.max_new_tokens=12"], [], 12, 12),
        (["eval.max_new_tokens=12"], ["sampling.max_new_tokens=30"], 30, 30),
        ([], ["sampling.max_new_tokens=30", "eval.max_new_tokens=50"], 50, 50),
    ],
)
@pytest.mark.parametrize("named", ["run", "run/config.yaml"])
def test_which_limit_applies(
    words, files, tmp_path, named, stored, typed, own_limit, benchmarks_limit
):
    """Training's own limit is 8."""
    trained = configured(
        *words, *stored, f"eval.benchmarks={files[0]}", output_dir=tmp_path / "run"
    )
    with RunFolder(trained, "rl") as folder:
        folder.start()
    config = evaluation_config([str(tmp_path / named), *typed])
    assert config.evaluation_sampling.token_limit == own_limit
    assert benchmark_configs(config)["plus"].evaluation_sampling.token_limit == benchmarks_limit


def test_a_file_of_no_benchmark_is_scored_whole_on_two_ranks(words, task_file, tmp_path):
    named = (f"eval.benchmarks={task_file}", "eval.samples=1", "eval.greedy=false")
    run_forked("eval", *words, *named, f"output_dir={tmp_path}/out", ranks=2)
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["tasks"] < results["benchmarks"]["tasks"]["tasks"] == 24


def test_rl_watches_benchmarks_but_chooses_its_best_on_the_valid_split(words, files, tmp_path, log):
    run, named = tmp_path / "run", "eval.benchmarks={},{}".format(*files)
    no_valid = ("data.train_ratio=0.8", "data.valid_ratio=0", "data.test_ratio=0.2")
    settings = (*words, *no_valid, named, "rl.validate_every=1", "eval.max_new_tokens=12")
    train_rl(configured(*settings, output_dir=run))
    for line in read_lines(run / "metrics.jsonl"):
        assert line["benchmark/plus/pass@1"] == line["benchmark/plus/base_pass@1"] == 0
        assert line["benchmark/mbpp/cut_off"] == 1
    plus, _ = read_lines(run / "validation-benchmarks/step-000000.jsonl")
    assert plus["prompt"].startswith(ASK) and plus["completion_tokens"] == 12
    assert "mbpp at step 2: greedy pass@1 0.0%; 1 of 1 replies were cut off" in log.text
    assert Recorded.read(run, "run").benchmark_scores["mbpp"] == {0: 0, 1: 0, 2: 0}
    assert "Benchmarks" in write_report(run).read_text()
    record = json.loads((run / "checkpoints/step-000002/larm.json").read_text())
    assert record["best"]["step"] == 0
    train_rl(configured(*settings, "eval.samples=3", output_dir=run))
    for key in ("eval.max_new_tokens", "eval.limit"):
        with pytest.raises(UserError, match=f"other settings: {key} was"):
            train_rl(configured(*settings, f"{key}=1", "rl.steps=3", output_dir=run))
