"""Has a teacher score the student's tokens: a model on each rank, or a vLLM server."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from scipy.special import logsumexp

from larm.common.config import Config
from larm.common.errors import UserError
from larm.common.http import Connection, ServerError
from larm.common.records import TokenSequence
from larm.models import linears
from larm.models.forward.attention import has_fast_path
from larm.models.forward.training_pass import autocast, pack, score
from larm.models.loading import ModelSource, find_model, load_model
from larm.runtime.hardware import Hardware
from larm.training import batches
from larm.training.algorithms.base import TrainingSample

_LIKELIEST_TOKENS = 20  # The most that vLLM gives by default.
_REQUESTS_AT_ONCE = 16
_RETRIES = 5


def find_teacher(config: Config, model: str, student: ModelSource) -> ModelSource:
    """Raises unless it can read all that the student can write, with the same meaning."""
    try:
        teacher = find_model(model)
    except UserError as error:
        raise UserError(f"teacher.{str(error).removeprefix('Cannot load the ')}") from None
    ours, theirs = (source.chat.tokenizer.get_vocab() for source in (student, teacher))
    if not ours.items() <= theirs.items():
        raise UserError(
            f"teacher.model: {model} has another tokenizer than the student, so it cannot score "
            "the student's tokens. Choose a model of the same family, or teach its replies by SFT."
        )
    written, read = (source.config.get_text_config().vocab_size for source in (student, teacher))
    if written > read:
        raise UserError(
            f"teacher.model: {model} has embeddings for {read} tokens, and the student can write "
            f"{written}. Choose a teacher with at least as many, or teach its replies by SFT."
        )
    longest = config.longest_episode_prompt + config.sampling.token_limit
    if (teacher.context_length or longest) < min(longest, student.context_length or longest):
        raise UserError(
            f"teacher.model: its context is {teacher.context_length} tokens, and an episode may "
            f"have {longest}. Lower data.max_prompt_tokens or sampling.max_new_tokens."
        )
    return teacher


class LocalTeacher:
    """Each rank holds a whole copy, and scores its share of the samples."""

    def __init__(
        self, source: ModelSource, hardware: Hardware, temperature: float, tokens_a_pass: int
    ) -> None:
        self._model = load_model(source, hardware.dtype).requires_grad_(False).to(hardware.device)
        self._hardware, self._temperature, self._budget = hardware, temperature, tokens_a_pass

    @torch.no_grad()
    def __call__(self, samples: list[TrainingSample]) -> list[np.ndarray]:
        model, hardware = self._model, self._hardware
        runs = batches.runs_of_rank(
            samples, self._budget, hardware.rank, hardware.ranks, False, not has_fast_path(model)
        )
        with autocast(hardware.device, hardware.dtype), linears.for_training(model):
            computed = [
                (batch, score(model, pack(model, batch), self._temperature).logprobs)
                for run, _ in runs
                for batch in run
            ]
        return [*batches.from_all_ranks(samples, computed, hardware).values()]


class ServedTeacher:
    """vLLM scores a prompt at temperature 1 only. Its likeliest tokens give a lower one's scale."""

    def __init__(self, config: Config, student: ModelSource, hardware: Hardware) -> None:
        settings, self._temperature = config.teacher, config.sampling.temperature
        root, key = (
            str(settings.url).rstrip("/").removesuffix("/v1"),
            os.environ.get("VLLM_API_KEY"),
        )
        self._connection = Connection(
            root, key, config.sampling.patience, _REQUESTS_AT_ONCE, _RETRIES
        )
        self._model, self._hardware = settings.model, hardware
        trial = TokenSequence.of(student.chat.encode_prompt("?"), student.chat.encode_reply("!"))
        hardware.on_all(lambda: self._logprobs(trial))

    def __call__(self, samples: list[TrainingSample]) -> list[np.ndarray]:
        hardware = self._hardware
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            mine = hardware.on_all(
                lambda: [*threads.map(self._logprobs, hardware.my_share(samples))]
            )
        return hardware.gather_shares(mine)

    def _logprobs(self, sequence: TokenSequence) -> np.ndarray:
        ids, mask = sequence.token_ids, sequence.loss_mask
        likeliest = 0 if self._temperature == 1 else _LIKELIEST_TOKENS
        request = {
            "model": self._model,
            "prompt": ids,
            "max_tokens": 1,
            "prompt_logprobs": likeliest,
        }
        try:
            answer = self._connection.ask("/v1/completions", request)
            places = zip(ids, mask, answer["choices"][0]["prompt_logprobs"], strict=True)
            return np.array([self._tempered(token, top) for token, is_own, top in places if is_own])
        except ServerError as error:
            raise UserError(f"teacher.url: {error}") from None
        except (LookupError, TypeError, ValueError):
            raise UserError("teacher.url: it gives no prompt_logprobs. Is it vLLM?") from None

    def _tempered(self, token: int, top: dict[str, Any]) -> float:
        logprob = top[str(token)]["logprob"]
        if self._temperature == 1:
            return logprob
        known = np.array([entry["logprob"] for entry in top.values()])
        # The others are taken to be as likely as the least likely of these, which is their most.
        rest, least = max(1e-30, 1 - np.exp(known).sum()), np.sort(known)[-_LIKELIEST_TOKENS:][0]
        tail = np.log(rest) + least * (1 / self._temperature - 1)
        return logprob / self._temperature - logsumexp([*known / self._temperature, tail])
