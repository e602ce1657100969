"""The training pass: log-probabilities, entropies and hidden states for each token of each reply."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from larm.models import attention
from larm.models.packing import Packed, Tree

_LOGITS_AT_ONCE = 1 << 25


class Scores(NamedTuple):
    """One entry for each reply token, the replies one after another."""

    logprobs: Tensor
    entropy: Tensor
    hidden: Tensor


def score(
    model: Any, trees: Sequence[Tree], temperature: float, entropy_grad: bool = False
) -> Scores:
    replies = [token for tree in trees for reply in tree.replies for token in reply]
    targets = torch.tensor(replies, device=model.device)
    if attention.has_fast_path(model):
        hidden = inputs = reply_states(model, trees)
        to_logits: Callable[[Tensor], Tensor] = model.get_output_embeddings()
    else:  # Such a model may scale or cap its logits, so it has to compute them itself.
        hidden, inputs = _general_forward(model, trees)
        to_logits = torch.nn.Identity()
    size = max(1, _LOGITS_AT_ONCE // model.config.get_text_config().vocab_size)
    # A chunk's logits are dropped at once, and computed again in the backward pass.
    chunks = [
        checkpoint(_score_chunk, to_logits, *chunk, temperature, entropy_grad, use_reentrant=False)
        for chunk in zip(inputs.split(size), targets.split(size), strict=True)
    ]
    logprobs, entropy = (torch.cat(each) for each in zip(*chunks, strict=True))
    return Scores(logprobs, entropy, hidden)


def reply_states(model: Any, trees: Sequence[Tree]) -> Tensor:
    """The hidden state that predicts each reply token."""
    if not attention.has_fast_path(model):
        return _general_forward(model, trees)[0]
    packed = Packed(trees, model.device)
    hidden = attention.hidden_states(model, packed, packed.token_ids, packed.positions)
    return hidden[0].index_select(0, packed.predictors)


def _score_chunk(
    to_logits: Callable[[Tensor], Tensor],
    inputs: Tensor,
    targets: Tensor,
    temperature: float,
    entropy_grad: bool,
) -> tuple[Tensor, Tensor]:
    logprobs = torch.log_softmax(to_logits(inputs).float() / temperature, dim=-1)
    chosen = logprobs.gather(1, targets[:, None])[:, 0]
    logprobs = logprobs if entropy_grad else logprobs.detach()
    return chosen, -(logprobs.exp() * logprobs).nansum(dim=-1)


def _general_forward(model: Any, trees: Sequence[Tree]) -> tuple[Tensor, Tensor]:
    """Hidden states and logits by the stock forward pass, a row for each reply."""
    pairs = [(tree.prompt, reply) for tree in trees for reply in tree.replies]
    rows = [torch.tensor(prompt + reply[:-1], device=model.device) for prompt, reply in pairs]
    attended = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    output = model(
        input_ids=pad_sequence(rows, batch_first=True),
        attention_mask=attended,
        output_hidden_states=True,
        use_cache=False,
    )
    predicts = attended.bool()
    for index, (prompt, _) in enumerate(pairs):
        predicts[index, : len(prompt) - 1] = False
    return output.hidden_states[-1][predicts], output.logits[predicts]
