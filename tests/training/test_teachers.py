import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import larm
from benchmarks.random_models import make_model, make_tokenizer, save_tiny_model
from benchmarks.stand_in import running
from larm.common.errors import UserError
from larm.common.records import Completion, Group, Rollout, Status, Task, Turn, Verdict
from larm.models.loading import find_model
from larm.runtime.hardware import Hardware
from larm.training.algorithms import algorithm_class
from larm.training.algorithms.distill import WithTeacher
from larm.training.learner import Learner, Models
from larm.training.teachers import LocalTeacher, ServedTeacher
from tests.support import configured
from tests.training import by_hand
from tests.training.toy import TOY

PROMPT = (0, 2, 40, 41, 3)
REPLIES = [(50, 51, 1), (60, 1), (70, 71, 72, 73)]
TEMPERATURE = 0.8


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It has other sizes than the student, and firmer opinions."""
    folder = tmp_path_factory.mktemp("teacher")
    return save_tiny_model(folder, num_hidden_layers=1, initializer_range=0.5)


def logprobs(model, ids):
    return by_hand.run_model(model, [], by_hand.Reply(PROMPT, ids, 0), TEMPERATURE)[0]


def group_of(student, rewards):
    rollouts = []
    for ids, reward in zip(REPLIES, rewards, strict=True):
        reply = Completion(ids, tuple(logprobs(student, ids).tolist()), "", "eos")
        rollouts.append(Rollout((Turn(reply, Verdict(Status.FAILED)),), reward))
    return Group(Task("t", "", ""), PROMPT, tuple(rollouts))


def gradient(student, teacher, algorithm, rewards, weight):
    config, hardware = configured(f"rl.algorithm={algorithm}"), Hardware()
    scorer = LocalTeacher(find_model(str(teacher)), hardware, TEMPERATURE, 8)
    taught = WithTeacher(algorithm_class(config.rl)(config.rl), scorer, weight)
    learner = Learner(taught, config.sampling, 0, hardware)
    learner.start(Models(student))
    learner.accumulate_gradients(taught.samples([group_of(student, rewards)], learner.values))
    return torch.cat([weight.grad.flatten() for weight in student.parameters()]), taught.metrics


@pytest.mark.parametrize(
    ("algorithm", "rewards", "advantages"),
    [
        ("distill", [1, 0, 0], [0, 0, 0]),
        ("rloo", [1, 0, 0], [1, -0.5, -0.5]),
        ("grpo", [0] * 3, [0] * 3),
    ],
)
def test_the_gradient_is_the_naive_one(teacher, algorithm, rewards, advantages):
    found, metrics = gradient(make_model(), teacher, algorithm, rewards, 0.3)
    student, master = make_model(), AutoModelForCausalLM.from_pretrained(teacher)
    loss = divergence = 0
    for ids, advantage in zip(REPLIES, advantages, strict=True):
        own = logprobs(student, ids)
        gains = (logprobs(master, ids) - own).detach()
        loss, divergence = (
            loss - ((advantage + 0.3 * gains) * own).sum() / 9,
            divergence - gains.sum() / 9,
        )
    loss.backward()
    expected = torch.cat([weight.grad.flatten() for weight in student.parameters()])
    assert (found - expected).norm() < 1e-4 * expected.norm()
    assert metrics["teacher_kl"] == pytest.approx(divergence.item(), rel=1e-4)


def test_a_model_that_teaches_itself_gets_no_gradient(tiny_model):
    found, metrics = gradient(make_model(), tiny_model, "distill", [1, 0, 0], 1)
    assert found.norm() < 1e-5 and abs(metrics["teacher_kl"]) < 1e-6


@pytest.mark.parametrize(("temperature", "error"), [(1, 1e-4), (0.8, 0.05)])
def test_a_server_scores_as_the_model_does(tiny_model, teacher, temperature, error):
    samples = algorithm_class(configured("rl.algorithm=rloo").rl)(configured().rl).samples(
        [group_of(make_model(), [1, 0, 0])], None
    )
    local = LocalTeacher(find_model(str(teacher)), Hardware(), temperature, 1024)(samples)
    with running(teacher) as server:
        words = [f"teacher.model={teacher}", f"teacher.url={server.url}"]
        config = configured(*words, f"sampling.temperature={temperature}")
        served = ServedTeacher(config, find_model(str(tiny_model)), Hardware())(samples)
    assert np.abs(np.concatenate(served) - np.concatenate(local)).max() < error


def test_a_tiny_student_approaches_its_teacher(words, tmp_path):
    """This teacher likes the first hundred tokens better, whatever came before."""
    master = make_model("gpt2")
    master.transformer.ln_f.weight.data *= 0
    master.transformer.ln_f.bias.data += 1
    master.transformer.wte.weight.data[5:100] += 0.1
    master.save_pretrained(tmp_path / "teacher")
    make_tokenizer().save_pretrained(tmp_path / "teacher")
    words += [*TOY, f"teacher.model={tmp_path}/teacher", "rl.algorithm=distill", "rl.steps=15"]
    words += ["rl.validate_every=0", "rl.learning_rate=1e-2", f"output_dir={tmp_path}/rl"]
    divergences = [line["teacher_kl"] for line in larm.train_rl(None, words).metrics]
    assert np.mean(divergences[-3:]) < 0.6 * divergences[0]


def test_ppo_learns_from_a_teacher_where_every_reply_fails(words, teacher, tmp_path):
    words += [f"teacher.model={teacher}", "rl.steps=1", "rl.validate_every=0", "data.verify=false"]
    (metrics,) = larm.train_rl(None, [*words, f"output_dir={tmp_path}"]).metrics
    assert (metrics["reward"], metrics["trained_tokens"]) == (0, metrics["completion_tokens"])
    assert metrics["grad_norm"] > 0 and metrics["critic_grad_norm"] > 0


def test_a_continued_run_notices_another_teacher_in_the_same_folder(words, tmp_path, log):
    words += [f"teacher.model={save_tiny_model(tmp_path / 'teacher')}", f"output_dir={tmp_path}/rl"]
    words += ["rl.validate_every=0", "data.verify=false"]
    for steps in (1, 2):
        larm.train_rl(None, [*words, f"rl.steps={steps}"])
    assert "has changed" not in log.text
    save_tiny_model(tmp_path / "teacher", num_hidden_layers=1)
    larm.train_rl(None, [*words, "rl.steps=3"])
    assert "was saved: teacher.model." in log.text


def test_a_teacher_with_fewer_embeddings_than_the_student_is_refused(words, teacher, tmp_path):
    wide = save_tiny_model(tmp_path / "wide", vocab_size=1024)
    words += [f"model={wide}", f"teacher.model={teacher}", f"output_dir={tmp_path}/rl"]
    with pytest.raises(UserError, match="the student can write 1024"):
        larm.train_rl(None, words)


def test_the_dry_run_counts_a_teacher_and_refuses_another_tokenizer(
    words, teacher, tmp_path, capsys
):
    words += [f"output_dir={tmp_path}/rl", "data.limit=4"]
    larm.train_rl(None, [*words, f"teacher.model={teacher}"], dry_run=True)
    assert "│ teacher " in capsys.readouterr().out
    other = save_tiny_model(tmp_path / "other")
    text = (other / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(text.replace("<|stop|>", "<|halt|>"))
    with pytest.raises(UserError, match="another tokenizer"):
        larm.train_rl(None, [*words, f"teacher.model={other}"])
