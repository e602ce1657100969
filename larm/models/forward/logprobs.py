"""Chosen tokens' log-probabilities and entropies, holding only a bounded number of logits."""

from typing import Any

import torch
from torch import Tensor

from larm.models.linears import product

_LOGITS_AT_ONCE = {"cpu": 1 << 24}
_LOGITS_AT_ONCE_ON_A_GPU = 1 << 27
# Computing them again takes a tenth of a CPU's training pass. A GPU is shorter of memory.
_CHUNKS_KEPT = {"cpu": 4}


def from_logits(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    logprobs = torch.log_softmax(logits.float() / temperature, dim=-1)
    entropy = -(logprobs.exp() * logprobs.clamp(min=torch.finfo().min)).sum(dim=-1)
    return logprobs.gather(1, targets[:, None])[:, 0], entropy


def from_hidden(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """As `from_logits(hidden @ weight.T, ...)`, a few tokens at a time."""
    device = hidden.device.type
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    with torch.autocast(device, enabled=False):
        return _Chunked.apply(hidden, weight, targets, temperature)


class _Chunked(torch.autograd.Function):
    """The backward pass turns each chunk's logits, kept or computed again, into their gradient."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        chosen, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        ctx.kept = {}
        room = _CHUNKS_KEPT.get(hidden.device.type, 0) if any(ctx.needs_input_grad) else 0
        for index, rows in enumerate(_chunks(hidden, weight)):
            logprobs = _logprobs(hidden[rows], weight, temperature)
            if index < room:
                ctx.kept[index] = logprobs
            chosen[rows] = logprobs.gather(1, targets[rows, None])[:, 0]
            entropy[rows] = -logprobs.exp().mul_(logprobs).sum(dim=-1)
        ctx.save_for_backward(hidden, weight, targets, entropy)
        ctx.set_materialize_grads(False)
        ctx.temperature = temperature
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, on_chosen: Tensor | None, on_entropy: Tensor | None) -> Any:
        hidden, weight, targets, entropy = ctx.saved_tensors
        on_chosen = torch.zeros_like(entropy) if on_chosen is None else on_chosen
        on_hidden = torch.empty_like(hidden)
        on_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for index, rows in enumerate(_chunks(hidden, weight)):
            logprobs = ctx.kept.pop(index, None)
            if logprobs is None:
                logprobs = _logprobs(hidden[rows], weight, ctx.temperature)
            # With p the softmax of z: d(log p[t])/dz = onehot(t) - p, and dH/dz = -p (log p + H).
            direct = on_chosen[rows, None] / ctx.temperature
            through_p = direct
            if on_entropy is not None:
                surprise = logprobs + entropy[rows, None]
                through_p = direct + surprise * (on_entropy[rows, None] / ctx.temperature)
            on_logits = (
                logprobs.exp_().mul_(-through_p).scatter_add_(1, targets[rows, None], direct)
            )
            on_logits = on_logits.to(weight.dtype)
            on_hidden[rows] = product(on_logits, weight.T)
            if on_weight is not None:
                on_weight.addmm_(on_logits.T, hidden[rows])
        return on_hidden, on_weight, None, None


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    at_once = _LOGITS_AT_ONCE.get(hidden.device.type, _LOGITS_AT_ONCE_ON_A_GPU)
    size = max(1, at_once // len(weight))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _logprobs(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    return product(hidden, weight).float().div_(temperature).log_softmax(dim=-1)
