"""Reads a prepared model's tensors, and makes products of them."""

from dataclasses import replace

import torch
from safetensors import safe_open
from torch import Tensor

from sparkinfer.backends.packed.layers.arithmetic import Arithmetic
from sparkinfer.backends.packed.layers.int8 import BLOCK, SMALL_BLOCK, Int8Linear, quantize
from sparkinfer.backends.packed.layers.linear import CastLinear, Linear
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import WEIGHTS_FILE


class Weights:
    """`transposed` is for layers that store their weight as (inputs, outputs), as GPT-2's do."""

    def __init__(self, model: Model, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic
        self.device, self.dtype, self.quantized = arithmetic.device, arithmetic.dtype, arithmetic.quantized
        self._path = model.folder / WEIGHTS_FILE
        with safe_open(self._path, "pt") as file:
            self._names = set(file.keys())

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def read(self, name: str) -> Tensor:
        """On the CPU, as stored. It may be a view of the file, so it is never changed in place."""
        # A mapping for each tensor, so that its pages leave this process once it has been converted.
        with safe_open(self._path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)

    def table(self, name: str) -> Tensor:
        """On a CPU a table stays mapped, as stored: workers share its pages, and touch only the rows that they use."""
        tensor = self.read(name)
        return tensor if self.device.type == "cpu" else self.place(tensor)

    def linear(
        self, *names: str, activation: str = "none", shift: Tensor | None = None, transposed: bool = False
    ) -> Linear:
        """The named layers side by side as one product, for an input that is too large by `shift`."""
        parts = [self._weight(name, transposed) for name in names]
        bias = None
        if shift is not None or any(f"{name}.bias" in self for name in names):
            bias = torch.cat([self.bias(name, transposed) for name in names])
            if shift is not None:
                bias -= torch.cat([part.float() @ shift.float() for part in parts])
        return _product(self.arithmetic, parts, bias, activation, BLOCK)

    def residual_linear(self, name: str, transposed: bool = False) -> Linear:
        """A product for `Linear.add_to`. It leaves out the layer's bias, which the caller adds elsewhere."""
        return _product(self.arithmetic, [self._weight(name, transposed)], None, "none", SMALL_BLOCK)

    def head(self, name: str, activation: str = "none") -> Linear:
        """A small last product, which is never quantized."""
        bias = self.place(self.bias(name)) if f"{name}.bias" in self else None
        return Linear(self.place(self.read(f"{name}.weight")), bias, activation)

    def product(self, name: str, weight: Tensor, bias: Tensor | None, precision: str | None = None) -> Linear:
        """A product over any weight, such as a tied embedding table. It takes and gives the network's dtype.

        `name` stands for these values among the node's shared copies, so one name must never mean two weights.
        `precision` is the network's unless given. Ask `int8_works` before giving "int8".
        """
        arithmetic = replace(self.arithmetic, precision=precision or self.arithmetic.precision)
        linear = _product(arithmetic, [weight], bias, "none", BLOCK)
        return linear if arithmetic.dtype == self.dtype else CastLinear(linear, arithmetic.dtype)

    def bias(self, name: str, transposed: bool = False) -> Tensor:
        """A layer's bias at float32 on the CPU, or zeros if it has none."""
        if f"{name}.bias" in self:
            return self.read(f"{name}.bias").float()
        return torch.zeros(len(self._weight(name, transposed)))

    def _weight(self, name: str, transposed: bool) -> Tensor:
        weight = self.read(f"{name}.weight")
        return weight.t() if transposed else weight


def _product(arithmetic: Arithmetic, parts: list[Tensor], bias: Tensor | None, activation: str, block: int) -> Linear:
    weight = torch.cat(parts) if len(parts) > 1 else parts[0]
    if bias is not None:
        bias = bias.to(arithmetic.device, arithmetic.dtype)
    if arithmetic.quantized and weight.shape[1] % block == 0:
        return Int8Linear(*quantize(weight, block), block, bias, activation)
    return arithmetic.linear(weight.to(arithmetic.device, arithmetic.dtype).contiguous(), bias, activation)
