"""`sft.replies`."""

import shutil

import pytest

from larm.commands import dry_run
from larm.commands.data import build_data
from larm.commands.evaluate import evaluate
from larm.commands.rl import train_rl
from larm.commands.sft import train_sft
from larm.common.errors import UserError
from larm.common.prompts import fenced
from larm.data.builders.detection import builder_for
from larm.models.loading import find_model
from larm.runtime.run_folder import RunFolder, stored_config
from tests.support import configured, read_lines, write_lines


@pytest.fixture
def splits(words):
    return builder_for(configured(*words).data).build_tasks("sft")


def line(task, completion, **changes):
    stored = {"task_id": task.task_id, "completion": completion, "stop_reason": "code_end"}
    return stored | {"status": "passed", "passed": True} | changes


def variant(task, number):
    return fenced(f"{task.solution}\nunused = {number}")


def test_passing_replies_are_taught_once_each_up_to_the_cap(
    words, splits, tiny_model, tmp_path, sft_rows
):
    many, one, none, *_ = splits["train"]
    commented = f"Sure:\n{fenced(one.solution + '  # Done.')}"
    (tmp_path / "run" / "rollouts").mkdir(parents=True)
    (tmp_path / "eval").mkdir()
    write_lines(
        tmp_path / "run" / "rollouts" / "step-000001.jsonl",
        [
            *(line(many, variant(many, number)) for number in (1, 2, 2, 3, 3, 3)),
            *[line(many, fenced("x = 'it passed other tests'"))] * 4,
            line(one, commented),
        ],
    )
    write_lines(
        tmp_path / "eval" / "samples.jsonl",
        [
            line(one, one.completion),
            line(none, variant(none, 1), passed=False),
            line(none, variant(none, 2), stop_reason="length"),
            line(none, variant(none, 3), turns=[{}, {}]),
        ],
    )
    words += [f"sft.replies={tmp_path / 'run'},{tmp_path / 'eval'}", "sft.max_steps=1"]
    train_sft(configured(*words, output_dir=tmp_path / "sft"))
    chat = find_model(str(tiny_model)).chat
    taught = [
        chat.decode_reply([each for each in labels if each != -100]) for _, labels in sft_rows
    ]
    assert sorted(taught) == sorted([variant(many, 3), variant(many, 2), one.completion])


@pytest.mark.parametrize("built", [False, True])
def test_a_stripped_reply_is_only_its_code(words, splits, tiny_model, tmp_path, sft_rows, built):
    task = splits["train"][0]
    reply = line(task, f"Sure:\n{fenced(task.solution.rstrip() + '  # Done.')}\nThat is all.")
    if built:
        build_data(configured(*words, "data.target=stripped", output_dir=tmp_path / "built"))
    words.append(f"data.source={tmp_path / 'built'}" if built else "data.target=stripped")
    words.append(f"sft.replies={write_lines(tmp_path / 'a.jsonl', [reply])}")
    train_sft(configured(*words, "sft.max_steps=1", output_dir=tmp_path / "sft"))
    ((_, labels),), chat = sft_rows, find_model(str(tiny_model)).chat
    assert chat.decode_reply([each for each in labels if each != -100]) == task.completion


def test_a_mixs_weights_neither_drop_nor_repeat_a_reply(
    words, task_file, tiny_model, tmp_path, sft_rows
):
    rows, names = read_lines(task_file), ["often", "once", "never", "unwanted"]
    files = [write_lines(tmp_path / f"{name}.jsonl", rows[n::4]) for n, name in enumerate(names)]
    words += [f"data.source=[{','.join(map(str, files))}]", "data.weights=1,5,1,0"]
    words += ["data.train_ratio=1", "data.valid_ratio=0", "data.test_ratio=0"]
    sources = builder_for(configured(*words).data).build_tasks("sft")["train"].by_source()
    wanted = [*sources["often"], sources["once"][0]]
    lines = [line(task, task.completion) for task in [*wanted, *sources["unwanted"]]]
    words.append(f"sft.replies={write_lines(tmp_path / 'a.jsonl', lines)}")
    words += ["sft.max_steps=1", "sft.per_device_train_batch_size=32"]
    train_sft(configured(*words, output_dir=tmp_path / "sft"))
    chat = find_model(str(tiny_model)).chat
    taught = [chat.decode_reply([n for n in labels if n != -100]) for _, labels in sft_rows]
    assert sorted(taught) == sorted(task.completion for task in wanted)


@pytest.mark.parametrize("split", ["valid", "test"])
def test_replies_to_held_out_tasks_are_refused(words, splits, tmp_path, split):
    good, held_out = splits["train"][0], splits[split][0]
    lines = [line(good, good.completion), line(held_out, "", passed=False)]
    words.append(f"sft.replies={write_lines(tmp_path / 'samples.jsonl', lines)}")
    config = configured(*words, output_dir=tmp_path / "sft")
    for command in (train_sft, lambda config: dry_run.dry_run(config, "sft")):
        with pytest.raises(UserError, match=f"{held_out.task_id}, which is not a task of the tr"):
            command(config)
    assert not (tmp_path / "sft").exists()


@pytest.mark.parametrize("command", [train_rl, evaluate])
def test_what_runs_and_evaluations_store_is_read(words, splits, tmp_path, command):
    command(configured(*words, "rl.validate_every=1", output_dir=tmp_path / "first"))
    config = configured(*words, f"sft.replies={tmp_path / 'first'}", output_dir=tmp_path / "sft")
    with pytest.raises(UserError, match="no whole reply passes"):  # The model is random.
        train_sft(config)
    file = min((tmp_path / "first").glob("rollouts/*"), default=tmp_path / "first/samples.jsonl")
    first, *rest = read_lines(file)
    (task,) = (each for each in splits["train"] if each.task_id == first["task_id"])
    write_lines(file, [first | line(task, task.completion), *rest])
    train_sft(config)
    assert (tmp_path / "sft" / "final" / "model.safetensors").exists()


@pytest.mark.parametrize("stop_reason", ["code_end", "length"])
def test_sft_samples_its_own_replies_once(
    words, splits, tiny_model, tmp_path, sft_rows, stop_reason
):
    def taught():
        chat = find_model(str(tiny_model)).chat
        return [chat.decode_reply([n for n in labels if n != -100]) for _, labels in sft_rows]

    words += ["sft.sampled_tasks=3", "sft.samples_per_task=2", "sft.max_steps=1"]
    train_sft(configured(*words, output_dir=tmp_path / "first"))
    # The model is random, so it gets the references.
    assert taught() and {*taught()} <= {task.completion for task in splits["train"]}
    sft_rows.clear()
    first, *rest = read_lines(tmp_path / "first/replies/samples.jsonl")
    assert len(rest) == 5
    with pytest.raises(UserError, match=r"settings: sampling\.temperature was 0\.8, not 1\.0\.\n"):
        changes = ["sampling.temperature=1", "sampling.batch_size=3"]
        train_sft(configured(*words, *changes, output_dir=tmp_path / "first"))
    (task,) = (each for each in splits["train"] if each.task_id == first["task_id"])
    passing = line(task, variant(task, 1), stop_reason=stop_reason)
    write_lines(tmp_path / "first/replies/samples.jsonl", [first | passing])
    for name in ("final", "checkpoints"):  # As if it had been stopped after sampling.
        shutil.rmtree(tmp_path / "first" / name)
    RunFolder(stored_config(tmp_path / "first"), "sft").start()
    train_sft(configured(*words, output_dir=tmp_path / "first"))
    if stop_reason == "length":
        assert taught() and {*taught()} <= {task.completion for task in splits["train"]}
    else:
        assert {*taught()} == {variant(task, 1)}


@pytest.mark.parametrize(
    ("words", "stops"),
    [
        ([], True),
        (["agent.turns=2"], False),
        (["sampling.engine=openai", "sampling.url=http://localhost:1/v1"], False),
    ],
)
def test_an_evaluation_ends_replies_with_their_code_only_if_asked_and_able(words, stops):
    assert not configured(*words).evaluation_sampling.stop_at_code_end
    asked = configured(*words, "eval.stop_at_code_end=true")
    assert asked.evaluation_sampling.stop_at_code_end == stops


def test_a_folder_without_replies_is_refused(words, tmp_path):
    with pytest.raises(UserError, match="there are no replies in"):
        train_sft(configured(*words, f"sft.replies={tmp_path}", output_dir=tmp_path / "sft"))
