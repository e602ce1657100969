import importlib.metadata
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.made_up_runs import HOSTILE, begun_run, evaluation, made_up_run
from larm.common.errors import UserError
from larm.common.records import Status
from larm.common.text_files import write_json_lines
from larm.evaluation.scores import read_replies
from larm.reporting import critic, critic_plots
from larm.reporting.census import Census
from larm.reporting.critic import critic_views
from larm.reporting.diagnoses import diagnose
from larm.reporting.recorded import Recorded
from larm.reporting.reply_data import highlighted, shown
from larm.reporting.report import write_report

TABLE = "def f(n):\n    return {3: 9, 4: 16, 7: 49}[n]"


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({}, None),
        ({"metrics": {"entropy": lambda step: 1 / step**2}}, "Entropy has collapsed"),
        ({"metrics": {"cut_off": lambda step: step / 20}}, "Many replies are cut off"),
        ({"metrics": {"flat_groups": lambda step: 0.9}}, "Most groups are flat"),
        (
            {"metrics": {"reward": lambda step: step / 10, "valid_pass@1": lambda step: 1 / step}},
            "Training reward rises while validation falls",
        ),
        ({"metrics": dict.fromkeys(["reward", "valid_pass@1"], lambda step: step / 10)}, None),
        ({"status": Status.SANDBOX_ERROR}, "The sandbox failed"),
        ({"text": TABLE}, "Some passing answers look like lookup tables"),
    ],
)
def test_each_trouble_gets_its_warning_and_no_other(tmp_path, changes, warning):
    run = Recorded.read(made_up_run(tmp_path, **changes), "run")
    titles = [each.title for each in diagnose(run, Census(run.batches()).kinds("run"))]
    assert titles == ([warning] if warning else [])


def test_a_run_in_progress(tmp_path):
    with (made_up_run(tmp_path) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "rew')
    page = write_report(tmp_path).read_text()
    assert "10 of 100 steps" in page and "in progress" in page
    assert "+33.3" in page and "<td>7.50</td>" in page
    markup = re.sub("<script>.*?</script>", "", page, flags=re.DOTALL)
    assert not re.findall(r'(?:src|href)="[^#]', markup)


def test_a_run_that_has_only_begun(tmp_path):
    made_up_run(tmp_path, steps=0)
    assert "no two scores to compare" in write_report(tmp_path).read_text()


def test_what_is_no_run_or_is_damaged(tmp_path):
    with pytest.raises(UserError, match=r"holds no run\.json"):
        write_report(tmp_path)
    (made_up_run(tmp_path) / "rollouts/step-000002.jsonl").write_text("[]\n")
    with pytest.raises(UserError, match=r"step-000002\.jsonl, line 1: damaged"):
        write_report(tmp_path)


def headings(run):
    return re.findall("<h2>(.+?)</h2>", write_report(run).read_text())


def test_an_evaluation_alone_has_no_empty_parts(tmp_path):
    run = evaluation(begun_run(tmp_path / "run", "eval"), {"a": 0, "b": 4, "c": 1})
    page = write_report(run).read_text()
    assert headings(run)[:3] == ["Summary", "Scores", "Replies"]
    for words in ("41.7%", "pass@1 by difficulty", "False (1), sampled", "Samples by status"):
        assert words in page
    assert "larm eval" not in page and "learning_rate" not in page


def test_sft_alone_has_no_empty_parts(tmp_path):
    run = begun_run(tmp_path, "sft", [{"step": 1, "loss": 2.5}, {"step": 2, "loss": 1.25}])
    page = write_report(run).read_text()
    assert headings(run) == ["Summary", "Curves", "Settings"]
    assert "averaged <strong>1.875</strong>. There are too few steps" in page
    assert "larm eval" not in page


@pytest.mark.parametrize(
    ("command", "evaluating", "section"),
    [
        ("sft", {"sft": {"sampled_tasks": 5}}, "sampling"),
        ("rl", {"eval": {"benchmarks": ["humaneval"]}}, "eval"),
    ],
)
def test_training_that_evaluates_shows_how_it_did_so(tmp_path, command, evaluating, section):
    plain = Recorded.read(begun_run(tmp_path / "plain", command), "plain")
    other = Recorded.read(begun_run(tmp_path / "other", command, **evaluating), "other")
    assert section in other.settings and section not in plain.settings


@pytest.mark.parametrize(
    ("losses", "early", "late", "verdict"),
    [
        ([1.0, 0.5] * 20, "0.750", "0.750", "within the noise"),
        ([1.0] + [0.75] * 38 + [0.5], "0.781", "0.719", "within the noise"),
        ([0.1] * 40, "0.100", "0.100", "within the noise"),
        ([2.1, 1.9] * 10 + [0.9, 1.1] * 10, "2.000", "1.000", "It fell"),
        ([0.9, 1.1] * 10 + [2.1, 1.9] * 10, "1.000", "2.000", "It rose"),
    ],
)
def test_the_sft_summary_compares_means_and_knows_noise(tmp_path, losses, early, late, verdict):
    metrics = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    page = write_report(begun_run(tmp_path, "sft", metrics)).read_text()
    assert f"{early} over the first 8 steps" in page and f"{late}</strong> over the last 8" in page
    assert verdict in page


def test_causes_are_counted_anew_for_an_earlier_releases_evaluation(tmp_path):
    run = evaluation(begun_run(tmp_path / "run", "eval"), {"a": 1}, by_failure={"cut off": 3})
    page = write_report(run).read_text()
    assert 'cause=wrong+answer">3</a>' in page and "cause=cut+off" not in page


def test_which_of_several_evaluations_is_shown(tmp_path):
    made_up_run(tmp_path)
    for name, passes in (("eval-valid", 1), ("eval", 3), ("eval-2", 0)):
        evaluation(tmp_path / name, {"a": passes})
    page = write_report(tmp_path).read_text()
    assert "Scores is from <code>eval</code>" in page and "75.0%" in page
    assert "Not shown: <code>eval-2, eval-valid</code>" in page


def test_an_evaluation_of_one_model_is_put_at_that_models_step(tmp_path):
    run = made_up_run(tmp_path / "run", model="base")
    models = {"base": [0], "/moved/run/checkpoints/step-000004": [4], "run/final": [10]}
    for model, steps in (models | {"other-run/final": []}).items():
        evaluation(run / "eval", {"a": 1}, model=model)
        assert [*Recorded.read(run, "run").evaluations] == steps


def test_runs_are_told_apart_by_their_paths(tmp_path):
    first, second = (begun_run(tmp_path / name / "rl", "rl") for name in "ab")
    path = write_report(first, second)
    assert path == second / "report-against-a-rl.html" and "b/rl against a/rl" in path.read_text()
    with pytest.raises(UserError, match="named twice"):
        write_report(first, first / ".." / "rl")


@pytest.mark.parametrize(
    ("passing", "failing", "verdict", "explained"),
    [
        (0.9, 0.1, "is useful", "96% smaller"),
        (0.55, 0.45, "is weak", "19% smaller"),
        (0.4, 0.6, "is no better than a constant guess", "44% larger"),
        (2.0, 1.0, "is no better than a constant guess", "300% larger"),
    ],
)
def test_the_verdict_on_a_critic(tmp_path, passing, failing, verdict, explained):
    path = made_up_run(tmp_path) / "validation/step-000010.jsonl"
    values = {True: [passing] * 2, False: [failing] * 2}
    write_json_lines(path, [x | {"values": values[x["passed"]]} for x in read_replies(path)])
    *_, view = critic_views(Recorded.read(tmp_path, "run"))
    assert view.verdict == f"This critic {verdict}" and explained in view.evidence


@pytest.mark.parametrize("is_recorded", [True, False], ids=["today", "an earlier release"])
def test_the_critic_is_judged_by_the_whole_reward(tmp_path, is_recorded):
    run = made_up_run(tmp_path, **{"rl.reward_funcs": "mine.py:bonus"})
    path, lines = run / "validation/step-000010.jsonl", []
    for line in read_replies(path):
        whole = line["reward"] + 3
        recorded = {"training_reward": whole} if is_recorded else {}
        lines.append(line | {"values": [whole, whole]} | recorded)
    write_json_lines(path, lines)
    *_, view = critic_views(Recorded.read(run, "run"))
    assert ("is useful" in view.verdict) == is_recorded != view.shows_tests_alone
    assert view.colour_scale == (0, 4 if is_recorded else 1)


def test_only_a_report_with_charts_holds_bokeh_and_as_its_makers_publish_it(tmp_path):
    (published,) = (x for x in importlib.metadata.files("bokeh") if x.name == "bokeh.min.js")
    page = write_report(made_up_run(tmp_path / "rl")).read_text()
    assert published.read_text() in page
    assert re.search(r"default-src 'none'; [^;]*; script-src( 'sha256-[\w+/=]+'){3}\"", page)
    assert "Bokeh Contributors" not in write_report(begun_run(tmp_path / "x", "eval")).read_text()


@given(
    st.lists(st.sampled_from(["```", "python", "\n", "\r", "\t", "def f", '"""', "# é", HOSTILE]))
)
def test_highlighting_changes_no_character(parts):
    reply = "".join(parts)
    assert "".join(text for _, text in highlighted(reply)) == shown(reply)


def test_the_panels_show_the_means_of_the_replies_still_going():
    group = [
        {"values": [0.2, 0.4, 0.9], "entropy": [1, 2, 3], "reward": 1.0, "passed": True},
        {"values": [0.4, 0.0], "entropy": [3, 0], "reward": 0.0, "passed": False},
    ]
    facts = {"task_id": "a", "status": "passed"}
    lines = [line | facts | {"tokens": ["x"] * len(line["values"])} for line in group]
    value, entropy = critic_plots.critic_figures(lines, gamma=0.5)["critic/task-1"].axes
    predicted, real = (line.get_ydata().tolist() for line in value.lines[:2])
    assert predicted == pytest.approx([0.3, 0.2, 0.9]) and real == [0.125, 0.25, 1]
    assert [ends.get_xydata().tolist() for ends in value.lines[2:]] == [[[3, 1]], [[2, 0]]]
    assert entropy.lines[0].get_ydata().tolist() == [2, 1, 3]


def test_the_trackers_pictures_share_their_ranges():
    reply = {"tokens": ["a", "b"], "status": "passed", "passed": True, "reward": 1.0}
    lines = [
        reply | {"task_id": "a", "values": [0.2, 0.4], "entropy": [1, 1], "training_reward": 5},
        reply | {"task_id": "b", "values": [-2, 0.1], "entropy": [4, 1], "training_reward": 0},
    ]
    figures = critic_plots.critic_figures(lines, gamma=1)
    first, second = ([axes.get_ylim() for axes in figures[f"critic/task-{n}"].axes] for n in (1, 2))
    assert first == second and first[0][0] < -2 and first[0][1] > 5 and first[1][1] >= 4


def test_a_calibrated_critic_lies_on_the_diagonal():
    chances, draws = np.random.default_rng(0).random((2, 5000))
    lines = [{"values": [p], "reward": float(u < p)} for p, u in zip(chances, draws, strict=True)]
    predicted, real = np.transpose(critic.calibration({"": lines}, 1))
    assert len(real) == 10 and real == pytest.approx(predicted, abs=0.06)
