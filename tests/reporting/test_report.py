import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from larm.common.errors import UserError
from larm.common.records import Status
from larm.reporting import browser, critic_plots
from larm.reporting.diagnoses import diagnose
from larm.reporting.highlighting import highlighted, shown
from larm.reporting.recorded import Recorded
from larm.reporting.report import write_report
from tests.reporting.made_up import HOSTILE, made_up_run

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
    run = Recorded.read(made_up_run(tmp_path, **changes))
    titles = [each.title for each in diagnose(run, browser.take_census(run))]
    assert titles == ([warning] if warning else [])


def test_a_run_in_progress(tmp_path):
    with (made_up_run(tmp_path) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "rew')
    page = write_report(tmp_path).read_text()
    assert "10 of 100 steps" in page and "in progress" in page
    assert "+33.3" in page and "<td>7.50</td>" in page
    assert not re.findall(r'(?:src|href)="[^#]', page)


def test_a_run_that_has_only_begun(tmp_path):
    made_up_run(tmp_path, steps=0)
    assert "no two scores to compare" in write_report(tmp_path).read_text()


def test_what_is_no_run_or_is_damaged(tmp_path):
    with pytest.raises(UserError, match=r"holds no run\.json"):
        write_report(tmp_path)
    (made_up_run(tmp_path) / "rollouts/step-000002.jsonl").write_text("[]\n")
    with pytest.raises(UserError, match=r"step-000002\.jsonl, line 1: damaged"):
        write_report(tmp_path)


@pytest.mark.parametrize(("limit", "value"), [("_MOST_REPLIES", 400), ("_MOST_BYTES", 100_000)])
def test_a_long_run_is_sampled_but_counted_whole(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(browser, limit, value)
    rare = made_up_run(tmp_path, steps=60) / "rollouts/step-000030.jsonl"
    rare.write_text(rare.read_text().replace('"failed"', '"sandbox_error"', 1))
    census = browser.take_census(Recorded.read(tmp_path))
    assert census.replies == 60 * 32 + 2 * 14 and 100 < census.shown < 410
    assert census.sandbox_errors == 1 and "sandbox_error" in json.dumps(census.groups)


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
    value, ends, entropy = critic_plots.along_the_reply(group, gamma=0.5).axes
    predicted, real = (line.get_ydata().tolist() for line in value.lines)
    assert predicted == pytest.approx([0.3, 0.2, 0.9]) and real == [0.125, 0.25, 1]
    assert [each.get_offsets().tolist() for each in ends.collections] == [[[3, 1]], [[2, 0]]]
    assert entropy.lines[0].get_ydata().tolist() == [2, 1, 3]


def test_a_calibrated_critic_lies_on_the_diagonal():
    chances, draws = np.random.default_rng(0).random((2, 5000))
    lines = [{"values": [p], "reward": float(u < p)} for p, u in zip(chances, draws, strict=True)]
    predicted, real = critic_plots.calibration({"": lines}, 1).axes[0].lines[1].get_data()
    assert len(real) == 10 and real == pytest.approx(predicted, abs=0.06)
