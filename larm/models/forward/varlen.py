"""Attention over a packed row in one FlashAttention call a layer, on GPUs that have it."""

import itertools

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

_MAX_HEAD_DIM = 256


def can_attend(query: Tensor) -> bool:
    head_dim = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype == torch.bfloat16
        and head_dim % 8 == 0
        and head_dim <= _MAX_HEAD_DIM
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


class Sequences:
    """Sequences that lie one after another. The queries of each are the last of its keys."""

    def __init__(
        self, query_lengths: list[int], key_lengths: list[int], device: torch.device
    ) -> None:
        self._bounds = _bounds(query_lengths, device), _bounds(key_lengths, device)
        self._longest = max(query_lengths), max(key_lengths)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """From queries (1, head, token, dim) and keys (token, head, dim) to (1, token, ...)."""
        repeats = query.shape[1] // key.shape[1]  # torch 2.11 has no argument for grouped heads.
        key, value = (each.repeat_interleave(repeats, 1) for each in (key, value))
        output = varlen_attn(
            query[0].transpose(0, 1).contiguous(),
            key,
            value,
            *self._bounds,
            *self._longest,
            scale=scale,
            window_size=(window - 1 if window else -1, 0),
        )
        assert isinstance(output, Tensor)
        return output[None]


def _bounds(lengths: list[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
