"""Tasks as the token ids that SFT learns from."""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
from datasets import Dataset, disable_caching
from trl import SFTConfig

from larm.common.errors import UserError
from larm.common.logging import logger
from larm.common.records import Task
from larm.data.preparation import MANY_TASKS, Prepared
from larm.data.quality.verification import DrawnTasks
from larm.data.task_table import TaskTable
from larm.models.chat import Chat
from larm.runtime.context import RunContext
from larm.training.curriculum import sources_to_train_on
from larm.training.sft.episodes import episode_of

Example = dict[str, list[int]]

_IGNORED = -100


def encode_example(task: Task, chat: Chat, most: int | None = None) -> Example:
    """Labels go by position, so the closing token keeps its own even if it is also padding.

    An episode's ids are those that the episode loop would make. It loses the turns beyond `most`.
    """
    if not (episode := episode_of(task)):
        prompt, reply = chat.encode_prompt(task.chat), chat.encode_reply(task.completion)
        return {"input_ids": [*prompt, *reply], "labels": [_IGNORED] * len(prompt) + [*reply]}
    given = chat.encode_prompt(episode.prompt)
    texts = [message.content for message in episode.messages[len(episode.prompt) :]]
    ids, labels = list[int](), list[int]()
    for place, (text, answer) in enumerate(itertools.zip_longest(texts[::2], texts[1::2])):
        reply = chat.encode_reply(text)
        reply = reply if answer is None else tuple(chat.in_history(reply))
        if most and len(ids) + len(given) + len(reply) > most and {*labels} - {_IGNORED}:
            break
        ids += [*given, *reply]
        labels += [_IGNORED] * len(given)
        labels += [_IGNORED] * len(reply) if place in episode.malformed_turns else reply
        given = chat.encode_observation(reply or given, answer) if answer is not None else ()
    return {"input_ids": ids, "labels": labels}


def examples(
    context: RunContext, prepared: Prepared, split: str, settings: SFTConfig, lazily: bool
) -> Dataset:
    """With `lazily`, a large split is tokenised as it is read, and `settings` says so to TRL."""
    source, tasks = context.source, prepared.splits[split]
    pairs = zip(tasks.column("defect"), tasks.column("completion"), strict=True)
    unfit = (defect or not completion for defect, completion in pairs)
    is_large = lazily and (len(prepared.splits["train"]) > MANY_TASKS or bool(prepared.deferred))
    prepared.drop_if(split, unfit, "no verified solution to teach")
    most = min(filter(None, (settings.max_length, source.context_length)), default=None)
    longest_prompt = context.folder.config.data.max_prompt_tokens

    def encoded(task: Task) -> Example | None:
        example = encode_example(task, source.chat, most)
        is_short = most is None or len(example["input_ids"]) <= most
        prompt_fits = example["labels"].count(_IGNORED) <= longest_prompt or episode_of(task)
        return example if is_short and (prompt_fits or not is_large) else None

    if is_large:
        settings.dataset_kwargs = {"skip_prepare_dataset": True}
        settings.remove_unused_columns = False
        if prepared.deferred:
            settings.dataloader_num_workers = 0  # A forked process cannot use the sandbox.
        drawn = DrawnTasks(prepared.deferred if split == "train" else (), context.sandbox)
        dataset = _encoded_when_read(prepared.require(split), encoded, drawn)
    else:
        found = [*map(encoded, prepared.splits[split])]
        reason = f"longer than sft.max_length or the model's context ({most})"
        prepared.drop_if(split, (each is None for each in found), reason)
        _warn_of_cut_episodes(prepared.require(split), source.chat, most)
        dataset = Dataset.from_list([*filter(None, found)])
    if split == "train" and prepared.weights:
        return dataset.select(_by_weight(prepared.splits[split], prepared.weights))
    return dataset


def _warn_of_cut_episodes(tasks: TaskTable, chat: Chat, most: int | None) -> None:
    lengths = [len(encode_example(task, chat)["input_ids"]) for task in tasks if episode_of(task)]
    if cut := [length for length in lengths if most and length > most]:
        logger.warning(
            "%d of %d episodes are longer than sft.max_length or the model's context (%d), so "
            "their last turns are not taught. The longest has %d tokens.",
            *(len(cut), len(lengths), most, max(cut)),
        )


def _encoded_when_read(
    tasks: TaskTable, encoded: Callable[[Task], Example | None], drawn: DrawnTasks
) -> Dataset:
    def at(places: list[int]) -> list[Example | None]:
        verified = drawn.verified([tasks[place % len(tasks)] for place in places])
        return [encoded(task) if task else None for task in verified]

    def next_to_fit(start: int) -> Example:
        for place in range(start + 1, start + MANY_TASKS):
            if example := at([place])[0]:
                return example
        raise UserError("Hardly any example is short enough. Raise sft.max_length.")

    def transform(batch: Mapping[str, list[int]]) -> dict[str, list[list[int]]]:
        pairs = zip(batch["place"], at(batch["place"]), strict=True)
        found = [example or next_to_fit(place) for place, example in pairs]
        return {name: [each[name] for each in found] for name in ("input_ids", "labels")}

    disable_caching()  # It would warn that the transform has no fingerprint.
    dataset = Dataset.from_dict({"place": np.arange(len(tasks))})
    dataset.set_format("custom", transform=transform)
    return dataset


def _by_weight(tasks: TaskTable, weights: Mapping[str, float]) -> np.ndarray:
    """An epoch keeps its length. A source is sampled or repeated to fill its share of that."""
    sources = np.array([*tasks.column("mix_source")])
    shuffled = np.random.default_rng(0).permutation
    shares = []
    for name in sources_to_train_on(tasks, weights):
        places = shuffled(np.flatnonzero(sources == name))
        count = round(len(tasks) * weights[name] / sum(weights.values()))
        logger.info("An epoch draws %d examples from the %d of %s.", count, len(places), name)
        shares.append(np.resize(places, count))
    return np.concatenate(shares)
