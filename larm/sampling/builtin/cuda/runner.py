"""Advances replies on a GPU, where launching a kernel takes longer than running it.

So a step and its draw are captured once as a CUDA graph, and then replayed. A graph holds
addresses and shapes. The weights and the cache therefore stay in place, and the rows are padded to
one of a few sizes.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from larm.common.errors import LarmError, first_line
from larm.common.logging import logger
from larm.models.forward import llama
from larm.models.forward.upload import upload
from larm.sampling.builtin.cache import KvCache
from larm.sampling.builtin.cuda import attention, cache, fused_draw
from larm.sampling.builtin.cuda.cache import Layout, PagedCache
from larm.sampling.builtin.cuda.trunk import Trunk
from larm.sampling.builtin.draw import Draw, Drawn
from larm.sampling.builtin.runner import PrefillRequest, Runner, SharedPromptRunner

_MAX_TOKENS_READ_AT_ONCE = 8192
_FEWEST_ROWS, _BUCKET_STEP = 8, 32


class _Graph(NamedTuple):
    """One step. It reads these tensors, and leaves the layout ready for the step after."""

    layout: Layout
    uniforms: Tensor
    replay: Callable[[], Drawn]


class CudaRunner(Runner):
    """Outlives a batch and an update of the model, so that its graphs do."""

    @torch.inference_mode(False)  # A frozen parameter may move into a tensor that is made here.
    @torch.no_grad()
    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        self.model, self._device, config = model, model.device, model.config
        self._trunk = Trunk(model, dtype)
        kv_heads, layers = config.num_key_value_heads, model.get_decoder().layers
        dim = layers[0].self_attn.head_dim
        self._cache = PagedCache(len(layers), kv_heads, dim, dtype, self._device)
        self._tile_size = attention.tile_size(config.num_attention_heads, kv_heads)
        self._max_rows = 0
        self._graphs: dict[tuple[int, Draw], _Graph] = {}
        self._pages_of_graphs = 0
        self._pool: Any = None
        self._is_checking = False

    @property
    def bytes(self) -> int:
        return self._trunk.weights.bytes + sum(layer.nbytes for layer in self._cache.layers)

    @torch.no_grad()
    def refresh(self) -> None:
        """Takes up the model's weights as they are now."""
        self._trunk.weights.refresh()

    def open_batch(self, rows: int, expected_lengths: Sequence[int]) -> None:
        """Takes up to so many rows from now on, and makes room for prompts and replies ahead."""
        self._max_rows = rows
        self._cache.reserve(expected_lengths)

    def room_for(self, waiting: Iterable[PrefillRequest]) -> int:
        count, rows, tokens = 0, len(self._cache.rows), 0
        for prefill in waiting:
            rows, tokens = rows + prefill.rows, tokens + len(prefill.unread)
            if rows > self._max_rows or (count and tokens > _MAX_TOKENS_READ_AT_ONCE):
                break
            count += 1
        return count

    def add(self, prefills: Sequence[PrefillRequest]) -> tuple[Tensor, Tensor]:
        rows, unread = [each.rows for each in prefills], [each.unread for each in prefills]
        prompts = self._cache.add([len(prefill.prompt) for prefill in prefills], rows)
        for prompt, prefill in zip(prompts, prefills, strict=True):
            if prefill.prefix is not None:
                self._cache.write(prompt, prefill.prefix)
        arrays = self._cache.layout_to_read(prompts, unread, self._tile_size)
        last_tokens = np.repeat(np.cumsum([*map(len, unread)]) - 1, rows)
        table, pages, predictors = upload([*arrays, last_tokens], self._device)
        layout = Layout(table, pages, has_replies=False)
        hidden = self._trunk(layout, self._cache.layers).index_select(0, predictors)
        return hidden, self._trunk.logits(hidden)

    def advance(self, token_ids: Sequence[int], uniforms: np.ndarray, draw: Draw) -> list[Drawn]:
        steps, rows = uniforms.shape
        assert steps <= cache.PAGE_TOKENS  # The padding rows have a single page.
        size = bucket_of(rows)
        self._cache.make_room(steps)
        graph = self._graph(size, draw)
        arrays = self._cache.layout_to_step(self._cache.rows, token_ids, size, self._tile_size)
        padded = np.pad(uniforms, [(0, 0), (0, size - rows)])
        table, pages, by_step = upload([*arrays, padded], self._device)
        graph.layout.table.copy_(table)
        graph.layout.pages.copy_(pages)
        drawn = []
        for numbers in by_step:
            graph.uniforms.copy_(numbers)
            # The next replay, of any graph, overwrites the outputs.
            drawn.append(Drawn(*(output[:rows].clone() for output in graph.replay())))
        for row in self._cache.rows:
            row.reply.length += steps
        return drawn

    def keep(self, rows: list[int]) -> None:
        self._cache.keep(rows)

    def cached(self, row: int) -> Tensor:
        return self._cache.copy_of(row)

    def check(self, prompt: tuple[int, ...]) -> None:
        """Raises unless replayed steps agree with the plain runner's, after the same prompts."""
        prefills = [PrefillRequest(prompt, 3), PrefillRequest(prompt[: len(prompt) // 3], 2)]
        plain = SharedPromptRunner(self.model, KvCache(5, 2, len(prompt), 2))
        plain_logits = torch.cat([plain.add([prefill])[1] for prefill in prefills])
        self.add(prefills)
        self._is_checking = True
        tokens, uniforms = plain_logits.argmax(dim=-1), np.linspace(0.1, 0.9, 10, dtype=np.float32)
        steps = self.advance(tokens.tolist(), uniforms.reshape(2, 5), Draw(temperature=1.0))
        self._is_checking = False
        self.keep([])
        for drawn in steps:
            hidden, logits = plain.step(tokens)
            logprobs = logits.float().log_softmax(dim=-1).gather(1, drawn.token_ids)
            in_states = (drawn.hidden[:, 0] - hidden).float().norm() / hidden.float().norm()
            in_logprobs = (drawn.logprobs - logprobs).abs().mean() / (1 - logprobs.mean())
            error = torch.maximum(in_states, in_logprobs).item()
            if not error < llama.rounding_tolerance(self._trunk.weights.dtype):
                raise LarmError(f"a replayed step differs from the plain one by {error:.0%}")
            tokens = drawn.token_ids[:, 0]
        fused_draw.check(self.model.config.vocab_size, self._trunk.weights.dtype, self._device)

    def _graph(self, size: int, draw: Draw) -> _Graph:
        if self._pages_of_graphs != self._cache.page_count:  # The cache has moved.
            self._graphs, self._pages_of_graphs = {}, self._cache.page_count
            self._pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None
        if (size, draw) not in self._graphs:
            # It is captured on padding alone, which writes only to the scratch page.
            arrays = self._cache.layout_to_step([], [], size, self._tile_size)
            table, pages, uniforms = upload([*arrays, np.zeros(size, np.float32)], self._device)
            layout = Layout(table, pages)
            step = functools.partial(_step, self._trunk, self._cache.layers, layout, uniforms, draw)
            self._graphs[size, draw] = _Graph(layout, uniforms, self._captured(step))
        return self._graphs[size, draw]

    def _captured(self, step: Callable[[], Drawn]) -> Callable[[], Drawn]:
        """Once the kernels are checked, replies under way go on even if a capture fails."""
        try:
            return capture(step, self._pool)
        except RuntimeError as error:
            if self._is_checking:
                raise
            logger.warning("Sampling is slower without CUDA graphs: %s", first_line(error))
            self._pool = None
            return step


def bucket_of(rows: int) -> int:
    """Returns the size that so many rows are padded to: 8, 16, or a multiple of 32."""
    if rows <= _BUCKET_STEP:
        return max(_FEWEST_ROWS, 1 << (rows - 1).bit_length())
    return -(-rows // _BUCKET_STEP) * _BUCKET_STEP


def capture(step: Callable[[], Drawn], pool: Any) -> Callable[[], Drawn]:
    """Returns a function that replays the step. Only a GPU has a pool, and graphs."""
    if pool is None:
        return step
    step()  # Triton compiles, and cuBLAS sets itself up. Neither may happen during a capture.
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.stream(torch.cuda.current_stream()),  # A failed capture does not restore it.
        # Other threads, such as NCCL's watchdog, may go on calling CUDA.
        torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
    ):
        drawn = step()

    def replay() -> Drawn:
        graph.replay()
        return drawn

    return replay


def _step(
    trunk: Trunk, entries: Sequence[Tensor], layout: Layout, uniforms: Tensor, draw: Draw
) -> Drawn:
    hidden = trunk(layout, entries)
    drawn = fused_draw.next_tokens(draw, hidden, trunk.logits(hidden), uniforms)
    layout.token_ids.copy_(drawn.token_ids[:, 0])
    layout.positions.add_(1)
    return drawn
