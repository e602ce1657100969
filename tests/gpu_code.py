"""Has a CPU run the GPU's code.

Triton's interpreter runs the real kernels, but takes a second for a step, and is silently wrong in
bf16. So tests that sample much use torch's operations in their place, unless `LARM_TEST_TRITON=1`.
"""

import functools
import os
from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers.models.llama.modeling_llama import rotate_half

from larm.sampling.builtin.draw import Draw

PAGE_TOKENS = 16


def on_a_cpu(patch, real_kernels=True):
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    if not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("LARM_TEST_GPU turns the interpreter off")
    # Much of its time would go to patching `triton.language` again for each call of a helper.
    prepare = functools.cache(interpreter._patch_lang)

    def call(self, *arguments, **options):
        prepare(self.fn)
        return self.rewrite()(*arguments, **options)

    patch.setattr(interpreter.InterpretedFunction, "__call__", call)
    patch.setattr("larm.models.forward.llama.TRITON_DEVICES", ("cpu",))
    patch.setattr("larm.sampling.builtin.cuda.cache.PAGE_TOKENS", PAGE_TOKENS)
    patch.setattr("larm.sampling.builtin.cuda.runner._FEWEST_ROWS", 2)
    patch.setattr("larm.sampling.builtin.cuda.runner.capture", capture)
    if not (real_kernels or os.environ.get("LARM_TEST_TRITON")):
        for function in (add_and_norm, rotate, swiglu):
            patch.setattr(f"larm.models.forward.kernels.{function.__name__}", function)
        patch.setattr("larm.sampling.builtin.cuda.attention.attend", attend)
        patch.setattr("larm.sampling.builtin.cuda.fused_draw.next_tokens", Draw.__call__)


def add_and_norm(residual, update, weight, epsilon, dtype):
    return F.rms_norm(residual.add_(update), weight.shape, weight, epsilon).to(dtype)


def rotate(heads, cos, sin, out, sign=1.0):
    return out.copy_(heads * cos[:, None] + rotate_half(heads) * sign * sin[:, None])


def swiglu(gate, up):
    return F.silu(gate) * up


def attend(query, entries, layout, scale, window):
    """Each token looks at the whole cache, through a mask, so that no shape depends on data."""
    _, positions, prompt_lengths, prompt_pages, reply_pages = layout.table[:5, :, None]
    place = torch.arange(len(entries))
    slots = (layout.pages[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten()
    in_prompt, in_reply = place - prompt_pages * PAGE_TOKENS, place - reply_pages * PAGE_TOKENS
    is_prompt = (in_prompt >= 0) & (in_prompt < prompt_lengths)
    distance = positions - torch.where(is_prompt, in_prompt, prompt_lengths + in_reply)
    is_seen = (is_prompt | (in_reply >= 0)) & (distance >= 0) & (distance < (window or 1 << 30))
    written = torch.where(is_seen.any(dim=0)[:, None, None], entries[slots], 0)
    keys, values = written.transpose(0, 1).chunk(2)
    output = F.scaled_dot_product_attention(
        *(heads[None] for heads in (query.transpose(0, 1), keys, values)),
        is_seen,
        scale=scale,
        enable_gqa=True,
    )
    return output[0].transpose(0, 1)


class _Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        aten = torch.ops.aten
        assert function.overloadpacket not in (aten.item, aten._local_scalar_dense), "it reads back"
        assert function.overloadpacket != aten.lift_fresh or not arguments[0].dim(), "it uploads"
        call = functools.partial(function, *arguments, **keywords or {})
        outputs = call()
        self.calls.append((call, tree_leaves(outputs)))
        return outputs


def capture(step, pool):
    """Like a CUDA graph, it repeats the recorded operations on the same memory, and no Python."""
    from triton.runtime.interpreter import InterpretedFunction

    graph, run = _Graph(), InterpretedFunction.run

    def launch(*arguments, **options):
        graph.calls.append((functools.partial(run, *arguments, **options), []))
        with _disable_current_modes():
            graph.calls[-1][0]()

    with mock.patch.object(InterpretedFunction, "run", launch), graph:
        drawn = step()

    def replay():
        for call, outputs in graph.calls:
            for output, new in zip(outputs, tree_leaves(call()), strict=False):
                if torch.is_tensor(output) and not output.is_set_to(new):
                    output.copy_(new)
        return drawn

    return replay
