import json

import pytest

from benchmarks.common import all_tasks
from larm.common.errors import UserError
from larm.common.records import Completion
from larm.data.grading import grade_files
from larm.evaluation.runner import evaluate
from larm.models.sampler import Sampler
from larm.training.sft import train_sft
from tests.support import configured, read_lines, run_larm, save_tiny_model


def test_scores_follow_from_the_verdicts(words, task_file, tmp_path, monkeypatch):
    """A stand-in model: one sampled reply in four is right, and every greedy one."""

    def sample(self, prompts, seeds, samples):
        answers = {self.encode(task.prompt): task.completion for task in all_tasks(task_file)}
        for index, prompt in enumerate(prompts):
            for place in range(samples):
                yield (
                    index,
                    place,
                    Completion((1,), (0,), "No" if place else answers[prompt], "eos"),
                )

    monkeypatch.setattr(Sampler, "sample", sample)
    evaluate(configured(*words, "eval.limit=5", output_dir=tmp_path / "eval"))
    results = json.loads((tmp_path / "eval/results.json").read_text())
    keys = ("tasks", "pass@1", "pass@2", "pass@4", "greedy_pass@1")
    assert [results[key] for key in keys] == [5, 0.25, 0.5, 1, 1]
    assert results["pass@1_interval"][0] < 0.25 < results["pass@1_interval"][1]

    grade_files(task_file, tmp_path / "eval/samples.jsonl", tmp_path / "again.jsonl", configured())
    for file in ("eval/samples.jsonl", "again.jsonl"):
        assert [line["passed"] for line in read_lines(tmp_path / file)] == [1, 0, 0, 0] * 5


@pytest.mark.parametrize("tasks", [5, 1])
def test_two_processes_give_the_samples_of_one(words, tmp_path, tasks):
    words.append(f"eval.limit={tasks}")
    evaluate(configured(*words, output_dir=tmp_path / "one"))
    run_larm("eval", *words, f"output_dir={tmp_path}/two", ranks=2)
    one, two = (
        [(line["task_id"], line["completion"]) for line in read_lines(run / "samples.jsonl")]
        for run in (tmp_path / "one", tmp_path / "two")
    )
    assert one == two and len(set(two)) == 4 * tasks


def test_a_model_without_a_template(words, tmp_path):
    model = save_tiny_model(tmp_path / "model", "gpt2", template=None)
    config = configured(*words, "eval.limit=2", model=model, output_dir=tmp_path / "eval")
    assert evaluate(config)["tasks"] == 2


def test_tasks_that_were_trained_on_are_pointed_out(words, tmp_path, log):
    train_sft(configured(*words, "sft.max_steps=1", output_dir=tmp_path / "sft"))
    words.append(f"model={tmp_path}/sft")
    assert not evaluate(configured(*words, "eval.split=test", output_dir=tmp_path / "a"))[
        "seen_in_training"
    ]
    results = evaluate(configured(*words, "eval.limit=3", output_dir=tmp_path / "b"))
    assert len(results["seen_in_training"]) == 3 and "trained on 3 of these 3" in log.text


def test_an_empty_split_is_an_error(words, tmp_path):
    ratios = ["data.train_ratio=1", "data.valid_ratio=0", "data.test_ratio=0"]
    with pytest.raises(UserError, match=r"data\.test_ratio"):
        evaluate(configured(*words, *ratios, "eval.split=test", output_dir=tmp_path / "eval"))
