"""Divides a step's samples among its updates, the ranks and their micro-batches."""

import itertools
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from larm.runtime.hardware import Hardware
from larm.training.algorithms.base import TrainingSample

MicroBatch = list[TrainingSample]
Run = list[MicroBatch]
"""One micro-batch of whole groups, or the several of one group that is over the budget."""


def minibatches(
    samples: list[TrainingSample], count: int, seed: int
) -> Iterator[list[TrainingSample]]:
    """Shuffles by group, so that replies stay with those that share their prompt."""
    groups = _by_group(samples)
    random.Random(seed).shuffle(groups)
    shuffled = [sample for group in groups for sample in group]
    bounds = [len(shuffled) * part // count for part in range(count + 1)]
    return (shuffled[start:end] for start, end in itertools.pairwise(bounds) if end > start)


def runs_of_rank(
    samples: list[TrainingSample],
    budget: int,
    rank: int,
    ranks: int,
    in_lockstep: bool,
    is_padded: bool,
) -> list[tuple[Run, bool]]:
    """Returns a rank's runs of micro-batches, each with whether it counts.

    FSDP needs every rank in every pass, and each backward pass right after its forward one. So
    `in_lockstep`, a run is one micro-batch, and an idle rank runs some that count for nothing.
    """
    runs = _padded_runs if is_padded else _runs
    if not in_lockstep:
        return [(run, True) for run in runs(share_of(samples, rank, ranks), budget)]
    passes = [
        [*itertools.chain(*runs(share_of(samples, other, ranks), budget))] for other in range(ranks)
    ]
    idle = [[min(samples, key=lambda sample: sample.loss_tokens)]]
    idle_passes = max(map(len, passes)) - len(passes[rank])
    return [([micro_batch], True) for micro_batch in passes[rank]] + [(idle, False)] * idle_passes


def share_of(samples: list[TrainingSample], rank: int, ranks: int) -> list[TrainingSample]:
    """Returns neighbours with about a rank's share of the tokens, so that few groups divide."""
    lengths = [sample.loss_tokens for sample in samples]
    total = sum(lengths)
    return [
        sample
        for sample, length, end in zip(samples, lengths, itertools.accumulate(lengths), strict=True)
        if (2 * end - length) * ranks // (2 * total) == rank
    ]


def _runs(samples: list[TrainingSample], budget: int) -> list[Run]:
    groups = _by_group(samples)
    small = _first_fit([group for group in groups if _token_count(group) <= budget], budget)
    large = [group for group in groups if _token_count(group) > budget]
    return [[micro_batch] for micro_batch in small] + [
        _first_fit([[sample] for sample in group], budget) for group in large
    ]


def _padded_runs(samples: list[TrainingSample], budget: int) -> list[Run]:
    """Each row repeats its prompt and is as long as the longest, so like lengths go together."""
    bins: list[MicroBatch] = []
    for sample in sorted(samples, key=lambda sample: len(sample.token_ids), reverse=True):
        if bins and (len(bins[-1]) + 1) * len(bins[-1][0].token_ids) <= budget:
            bins[-1].append(sample)
        else:
            bins.append([sample])
    return [[micro_batch] for micro_batch in bins]


def _token_count(samples: list[TrainingSample]) -> int:
    """A prompt counts once for its group."""
    prompts = {sample.group: len(sample.prompt_ids) for sample in samples}
    replies = (len(sample.token_ids) - prompts[sample.group] for sample in samples)
    return sum(prompts.values()) + sum(replies)


def _first_fit(pieces: list[list[TrainingSample]], budget: int) -> list[MicroBatch]:
    bins: list[MicroBatch] = []
    for piece in sorted(pieces, key=_token_count, reverse=True):
        fitting = next((held for held in bins if _token_count(held + piece) <= budget), None)
        if fitting is None:
            bins.append(list(piece))
        else:
            fitting += piece
    return bins


def from_all_ranks(
    samples: list[TrainingSample], computed: list[tuple[MicroBatch, Tensor]], hardware: Hardware
) -> dict[TrainingSample, np.ndarray]:
    """Each rank brings a number for each token of its micro-batches, and gets all samples' rows."""
    lengths = [sample.loss_tokens for sample in samples]
    joined = torch.zeros(sum(lengths), device=hardware.device)
    rows = dict(zip(samples, joined.split(lengths), strict=True))
    for micro_batch, numbers in computed:
        pieces = numbers.split([sample.loss_tokens for sample in micro_batch])
        for sample, piece in zip(micro_batch, pieces, strict=True):
            rows[sample] += piece
    hardware.sum_in_place([joined])
    return dict(zip(samples, map(Tensor.numpy, joined.cpu().split(lengths)), strict=True))


def _by_group(samples: list[TrainingSample]) -> list[list[TrainingSample]]:
    return [list(group) for _, group in itertools.groupby(samples, key=lambda sample: sample.group)]
