"""Draws as `Draw` does, but reads the logits only once, and keeps no copy of them in fp32.

One kernel sums the probabilities of each block of the vocabulary. A second finds the block in which
a row's uniform number falls, and then the word in that block.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from larm.common.errors import LarmError
from larm.sampling.builtin.draw import Draw, Drawn

_WORDS_A_BLOCK = 2048


def next_tokens(draw: Draw, hidden: Tensor, logits: Tensor, uniforms: Tensor) -> Drawn:
    """`logits` is shaped (row, word), and `uniforms` (row,)."""
    if draw.top_k or draw.top_p < 1:  # These need the words in order.
        return draw(hidden, logits, uniforms)
    rows, words = logits.shape
    blocks = triton.cdiv(words, _WORDS_A_BLOCK)
    sums = logits.new_empty(rows, blocks, 2, dtype=torch.float32)
    token_ids, logprobs = sums.new_empty(rows, 1, dtype=torch.int64), sums.new_empty(rows, 1)
    inputs = (logits, logits.stride(0), float(draw.temperature or 1), sums)
    sizes = {"WORDS": words, "BLOCK": _WORDS_A_BLOCK, "BLOCKS": blocks}
    _sum_blocks[rows, blocks](*inputs, **sizes)
    _pick[(rows,)](
        *(*inputs, uniforms, token_ids, logprobs),
        **sizes,
        PADDED_BLOCKS=triton.next_power_of_2(blocks),
        IS_GREEDY=not draw.temperature,
    )
    return Drawn(token_ids, logprobs, hidden[:, None])


def check(words: int, dtype: torch.dtype, device: torch.device) -> None:
    """Raises unless the kernels choose the words that `Draw` does, on this card."""
    generator = torch.Generator().manual_seed(0)
    # Few words are possible, so that rounding decides no draw.
    possible = torch.randint(words, (8, 16), generator=generator)
    logits = torch.full((8, words), -torch.inf)
    logits = logits.scatter(1, possible, torch.arange(16.0).repeat(8, 1)).to(device, dtype)
    uniforms = torch.rand(8, generator=generator).to(device)
    for draw in (Draw(temperature=0), Draw(temperature=4.0)):
        ours, plain = next_tokens(draw, logits, logits, uniforms), draw(logits, logits, uniforms)
        if not torch.equal(ours.token_ids, plain.token_ids):
            raise LarmError("the kernels for the draw choose other words than torch")


@triton.jit
def _sum_blocks(
    logits: tl.tensor,
    stride: tl.tensor,
    temperature: tl.tensor,
    sums: tl.tensor,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Stores a block's highest logit, and its weight where that logit's word weighs 1."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    scaled = _block_of(logits + row * stride, block, WORDS, BLOCK) / temperature
    highest = tl.maximum(tl.max(scaled), -1e30)
    mine = sums + 2 * (row * BLOCKS + block)
    tl.store(mine, highest)
    tl.store(mine + 1, tl.sum(tl.exp(scaled - highest)))


@triton.jit
def _pick(
    logits: tl.tensor,
    stride: tl.tensor,
    temperature: tl.tensor,
    sums: tl.tensor,
    uniforms: tl.tensor,
    token_ids: tl.tensor,
    logprobs: tl.tensor,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    IS_GREEDY: tl.constexpr,
) -> None:
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_BLOCKS)
    own_logits, own_sums = logits + row * stride, sums + 2 * (row * BLOCKS + blocks)
    highests = tl.load(own_sums, blocks < BLOCKS, other=float("-inf"))
    highest = tl.max(highests)
    weights = tl.load(own_sums + 1, blocks < BLOCKS, other=0.0) * tl.exp(highests - highest)
    total = tl.sum(weights)
    if IS_GREEDY:
        block = tl.argmax(highests, 0)
        word = tl.argmax(_block_of(own_logits, block, WORDS, BLOCK), 0)
    else:
        block, rest = _reached(weights, (1 - tl.load(uniforms + row)) * total, PADDED_BLOCKS)
        scaled = _block_of(own_logits, block, WORDS, BLOCK) / temperature
        word, rest = _reached(tl.exp(scaled - highest), rest, BLOCK)
    token = tl.minimum(block * BLOCK + word, WORDS - 1)  # Logits may be NaN.
    chosen = tl.load(own_logits + token).to(tl.float32) / temperature
    tl.store(token_ids + row, token)
    tl.store(logprobs + row, chosen - highest - tl.log(total))


@triton.jit
def _block_of(
    logits: tl.tensor, block: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    word = block * BLOCK + tl.arange(0, BLOCK)
    return tl.load(logits + word, word < WORDS, other=float("-inf")).to(tl.float32)


@triton.jit
def _reached(
    weights: tl.tensor, target: tl.tensor, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns where the running sum reaches the target, and how far into that weight it does."""
    places = tl.arange(0, COUNT)
    # Rounding may leave the whole sum short of the target. Even then, no weight of 0 is chosen.
    last = tl.max(tl.where(weights > 0, places, 0))
    place = tl.min(tl.where((tl.cumsum(weights, 0) >= target) & (weights > 0), places, last))
    return place, target - tl.sum(tl.where(places < place, weights, 0.0))
