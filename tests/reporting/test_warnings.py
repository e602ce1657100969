"""A run that learns nothing says so: in the report, while it trains, and when it ends."""

import pytest

from benchmarks.made_up_runs import HEALTHY, TASKS, group, made_up_run
from larm.commands.rl import train_rl
from larm.common.records import Status
from larm.evaluation.scores import rollout_lines
from larm.reporting.diagnoses import LiveWarnings, TrainingHistory, diagnose_steps
from larm.reporting.report import write_report
from tests.support import configured, run_forked

NOTHING = "The run has learned nothing"
ZERO = {"reward": 0.0, "reward_tests": 0.0, "flat_groups": 1.0, "trained_tokens": 0}
SOLVED = ZERO | {"reward": 1.0, "reward_tests": 1.0, "status_passed": 1.0}


def diagnoses(steps, *settings):
    history = TrainingHistory(configured(*settings).rl)
    for step, metrics in enumerate(steps, 1):
        history.add({"step": step, **HEALTHY, **metrics})
    return {diagnosis.title: diagnosis.text for diagnosis in diagnose_steps(history)}


def warned(log):
    """The first sentence of each warning. A record may reach pytest by two handlers."""
    records = dict.fromkeys(record for record in log.records if record.levelname == "WARNING")
    return [record.getMessage().partition(". ")[0] for record in records]


@pytest.mark.parametrize(
    ("metrics", "settings", "words"),
    [
        (ZERO | {"cut_off": 0.9}, [], "every reward was 0. The likely cause is that 90.0% of"),
        (ZERO | {"status_no_code": 0.8}, [], "80.0% of the replies hold no code"),
        (ZERO, [], "too hard"),
        (ZERO | {"trained_tokens": 9}, ["rl.skip_flat_groups=false"], "every reward was 0"),
        (ZERO | {"trained_tokens": 9}, ["rl.samples_per_prompt=1"], "every reward was 0"),
        (ZERO | {"reward": None, "status_sandbox_error": 1.0}, [], "larm doctor"),
        (SOLVED | {"cut_off": 1.0}, [], "differed in reward. The model already solves"),
        (SOLVED | {"reward": 0.5, "status_passed": 0.5}, [], "always solved or never"),
        ({"cut_off": 1.0, "trained_tokens": 0}, ["rl.cut_off=skip"], "100.0% of the replies were"),
        ({"learning_rate": 0.0}, ["rl.steps=20", "rl.critic_warmup_steps=20"], "only the critic"),
    ],
)
def test_learning_nothing_is_named_with_its_cause(metrics, settings, words):
    found = diagnoses([metrics] * 20, *settings)
    assert words in found[NOTHING] and "Most groups are flat" not in found


@pytest.mark.parametrize(
    ("steps", "settings"),
    [
        ([{"reward_tests": 0.5}] + [ZERO] * 19, []),
        ([SOLVED | {"trained_tokens": 9}] * 20, ["rl.samples_per_prompt=1"]),
        ([SOLVED | {"trained_tokens": 9, "cut_off": 0.1}] * 20, ["rl.cut_off=zero"]),
        ([{}] * 20, ["rl.critic_warmup_steps=30"]),
    ],
)
def test_a_run_with_some_signal_is_not_said_to_learn_nothing(steps, settings):
    assert set(diagnoses(steps, *settings)) <= {"Most groups are flat"}


def test_a_custom_reward_does_not_hide_that_no_test_passes():
    found = diagnoses([{"reward": -0.1, "reward_tests": 0.0}] * 20)
    assert [*found] == [f"{NOTHING} from the tests"]


def test_distillation_is_not_expected_to_learn_from_the_tests():
    steps = [{"reward": 0.0, "reward_tests": 0.0, "teacher_kl": 0.5}] * 20
    assert not diagnoses(steps, "rl.algorithm=distill", "teacher.model=large")


def test_one_odd_batch_at_either_end_of_a_short_run_is_no_trend():
    assert not diagnoses([{"entropy": 0.9}, *[{}] * 6, {"entropy": 0.2, "cut_off": 0.5}])


def test_each_warning_comes_once_and_only_those_that_hold_come_again(log):
    warnings = LiveWarnings(configured().rl)
    for step in range(1, 61):
        statuses = [Status.SANDBOX_ERROR if step in (2, 9) else Status.PASSED]
        warnings.observe_replies(rollout_lines(step, [group(TASKS[0], statuses)]))
        warnings.observe_metrics({"step": step, **HEALTHY, "cut_off": float(step % 30 in (8, 9))})
    warnings.log_remaining()
    assert warned(log) == [
        "Step 2: The sandbox failed",
        "Step 8: Many replies are cut off",
        "At the end: The sandbox failed",
    ]


def test_a_continued_run_remembers_its_replies_and_its_first_validation(tmp_path, log):
    run = made_up_run(tmp_path, status=Status.SANDBOX_ERROR, metrics={"reward": lambda n: n / 10})
    (run / "rollouts/step-000003.jsonl").write_text("damaged")
    warnings = LiveWarnings(configured().rl)
    warnings.restore(run)
    assert not warned(log)
    warnings.observe_metrics({"step": 11, **HEALTHY, "reward": 1.0, "valid_pass@1": 0.0})
    assert "from 33.3% to 0.0%" in log.text
    assert f"{9 * 16 + 2 * 4} replies could not be graded" in log.text


def test_a_real_run_that_learns_nothing_says_so_whenever_it_is_run(words, tmp_path, log):
    words += ["rl.validate_every=0", "rl.prompts_per_step=1", f"output_dir={tmp_path}"]
    endings = ["At the end: Many replies are cut off", f"At the end: {NOTHING}"]
    train_rl(configured(*words, "rl.steps=3"))
    assert warned(log)[1:] == endings and "reference solutions are longer" in warned(log)[0]

    log.clear()
    train_rl(configured(*words, "rl.steps=7"))
    assert warned(log)[1:] == [f"Step 5: {NOTHING}", "Step 5: Many replies are cut off", *endings]
    last_line = log.messages[-1]
    assert "In 7 step(s), every reward was 0" in last_line and "were cut off" in last_line

    log.clear()
    train_rl(configured(*words, "rl.steps=7"))
    assert "This run has finished" in log.text and log.messages[-1] == last_line
    assert last_line.partition(". ")[2] in write_report(tmp_path).read_text()


def test_only_the_first_rank_warns(words, tmp_path):
    words += ["rl.validate_every=0", "rl.steps=5", "data.verify=false", f"output_dir={tmp_path}"]
    lines = run_forked("rl", *words, ranks=2).stderr.splitlines()
    for warning, count in ((NOTHING, 2), ("reference solutions are longer", 1)):
        assert ["[rank 0 rl]" in line for line in lines if warning in line] == [True] * count
