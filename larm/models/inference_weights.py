"""Linear layers made ready for many small products with weights that do not change."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Below this many weights, preparing them costs more than it saves.
_MIN_WEIGHTS_TO_PACK = 1 << 16


@contextlib.contextmanager
def inference_weights(model: nn.Module, dtype: torch.dtype, rows: int) -> Iterator[None]:
    """The copies last for this block only, so they can never be older than the weights."""
    layers = [
        each for each in model.modules() if type(each) is nn.Linear and "forward" not in vars(each)
    ]
    try:
        for layer in layers:
            if forward := _prepared(layer, dtype, rows):
                vars(layer)["forward"] = forward
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _prepared(layer: nn.Linear, dtype: torch.dtype, rows: int) -> Callable[[Tensor], Tensor] | None:
    weight, bias = layer.weight.detach(), None if layer.bias is None else layer.bias.detach()
    if dtype == torch.bfloat16 != weight.dtype:  # Autocast would cast them again for every token.
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        return lambda inputs: F.linear(inputs.to(dtype), weight, bias)
    can_pack = (
        weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    )
    if can_pack and weight.numel() >= _MIN_WEIGHTS_TO_PACK:
        # With few rows, rearranging the weights is most of a product. oneDNN can do it just once.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
        product = torch.ops.mkldnn._linear_pointwise.default
        return lambda inputs: product(inputs, packed, bias, "none", [], "")
    return None
