"""Gives the linear layers of any transformers model our faster products, on a CPU.

Only a layer's `forward` is replaced. Its class, `weight` and `bias` stay, for the code that reads them directly.
transformers maps the weights from their file, so those that nothing reads take no memory.
"""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sparkinfer.backends.packed.layers.arithmetic import Arithmetic
from sparkinfer.backends.packed.layers.int8 import BLOCK, SMALL_BLOCK
from sparkinfer.backends.packed.layers.linear import Linear
from sparkinfer.backends.packed.layers.weights import Weights
from sparkinfer.backends.sharing import shared_checkpoint
from sparkinfer.models.prepared import Model

_LEAST_WORK = 1 << 19
"""In multiplications. Below it, a call to oneDNN costs more than it saves."""


def folder_to_load(model: Model, arithmetic: Arithmetic) -> Path:
    return shared_checkpoint(model, arithmetic.dtype) if arithmetic.shared else model.folder


def use_fast_products(network: nn.Module, model: Model, arithmetic: Arithmetic) -> None:
    if arithmetic.device.type != "cpu" or (arithmetic.linear is Linear and not arithmetic.quantized):
        return
    weights = Weights(model, arithmetic)
    for name, layer in network.named_modules():
        if _is_plain(layer, arithmetic.dtype):
            layer.forward = FastForward(name, layer, weights)


def _is_plain(layer: nn.Module, dtype: torch.dtype) -> bool:
    """A subclass with its own `forward`, or a weight that is computed on each call, may do anything."""
    weight = layer._parameters.get("weight")
    computes_a_product = type(layer).forward in (nn.Linear.forward, Conv1D.forward) and "forward" not in vars(layer)
    return computes_a_product and type(weight) is nn.Parameter and weight.dtype == dtype and weight.numel() > 0


class FastForward:
    def __init__(self, name: str, layer: nn.Module, weights: Weights) -> None:
        self._name, self._layer, self._weights = name, layer, weights
        self._original: Callable[[Tensor], Tensor] = partial(type(layer).forward, layer)
        self._weight = layer.get_parameter("weight")
        self._stamp = _stamp(self._weight)
        # The repeated layers have a number in their name. The others are heads, which stay in floating point.
        self._quantized = weights.quantized and any(map(str.isdigit, name.split(".")))
        self._least_rows = 1 if self._quantized else max(_LEAST_WORK // self._weight.numel(), 2)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.numel() // x.shape[-1]
        if rows < self._least_rows or x.dtype != self._weight.dtype or self._has_changed():
            return self._original(x)
        product = self._product(_padded(x.reshape(rows, -1)))
        return product[:rows].view(*x.shape[:-1], -1)

    def _has_changed(self) -> bool:
        """Some models, such as RWKV, rescale their weights as they run."""
        weight = self._layer._parameters.get("weight")
        return weight is None or _stamp(weight) != self._stamp

    @cached_property
    def _product(self) -> Linear:
        """Made on the first call, which never comes for a layer whose weight is only read."""
        weight, bias = self._weight.detach(), self._layer._parameters.get("bias")
        weight = weight.t() if isinstance(self._layer, Conv1D) else weight
        block = SMALL_BLOCK if weight.shape[1] > weight.shape[0] else BLOCK
        return self._weights.product(
            self._name, weight, None if bias is None else bias.detach(), self._quantized, block
        )


def _stamp(weight: Tensor) -> tuple[int, int]:
    """A model that was loaded inside the caller's `inference_mode` does not count its changes."""
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


def rounded_up(rows: int) -> int:
    """oneDNN compiles a kernel of about 1 MB for each count of rows, so the counts are kept to 16 for each doubling."""
    step = 1 if rows <= 16 else max(1 << (rows.bit_length() - 5), 4)
    return rows + -rows % step


def _padded(x: Tensor) -> Tensor:
    spare = rounded_up(len(x)) - len(x)
    return torch.cat([x, x.new_zeros(spare, x.shape[1])]) if spare else x.contiguous()
