"""Reads a prepared model's tensors, and makes products of them."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from safetensors import safe_open
from torch import Tensor

from sparkinfer.backends.packed.layers.arithmetic import Arithmetic
from sparkinfer.backends.packed.layers.int8 import BLOCK, SMALL_BLOCK, Int8Linear, PrepackedInt8Linear, quantize
from sparkinfer.backends.packed.layers.linear import Linear
from sparkinfer.backends.sharing import shared_tensors
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import WEIGHTS_FILE


class Weights:
    """`transposed` is for layers that store their weight as (inputs, outputs), as GPT-2's do."""

    def __init__(self, model: Model, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic
        self.device, self.dtype, self.quantized = arithmetic.device, arithmetic.dtype, arithmetic.quantized
        self._model = model
        self._file = safe_open(model.folder / WEIGHTS_FILE, "pt")
        self._names = set(self._file.keys())

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def read(self, name: str) -> Tensor:
        """On the CPU, as stored. It may be a view of the file, so it is never changed in place."""
        # For private weights, a mapping for each tensor, so that its pages leave this process once it is converted.
        file = self._file if self.arithmetic.shared else safe_open(self._model.folder / WEIGHTS_FILE, "pt")
        tensor: Tensor = file.get_tensor(name)
        return tensor if tensor.ndim > 1 else tensor.clone()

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
        return self._product(self.arithmetic, names, parts, bias, activation, BLOCK)

    def residual_linear(self, name: str, transposed: bool = False) -> Linear:
        """A product for `Linear.add_to`. It leaves out the layer's bias, which the caller adds elsewhere."""
        return self._product(self.arithmetic, (name,), [self._weight(name, transposed)], None, "none", SMALL_BLOCK)

    def head(self, name: str, activation: str = "none") -> Linear:
        """A small last product, which is never quantized."""
        bias = self.place(self.bias(name)) if f"{name}.bias" in self else None
        return Linear(self._joined((name,), [self.read(f"{name}.weight")], self.dtype), bias, activation)

    def product(
        self, name: str, weight: Tensor, bias: Tensor | None, quantizes: bool = True, block: int = BLOCK
    ) -> Linear:
        """A product over any weight, such as a tied embedding table.

        `name` tells the weight from the model's others, among the converted copies that a node's workers share.
        In an int8 network it `quantizes`, rotating `block` channels together, or else stays at float32.
        """
        arithmetic = (
            self.arithmetic if quantizes or not self.quantized else replace(self.arithmetic, precision="float32")
        )
        return self._product(arithmetic, (name,), [weight], bias, "none", block)

    def bias(self, name: str, transposed: bool = False) -> Tensor:
        """A layer's bias at float32 on the CPU, or zeros if it has none."""
        if f"{name}.bias" in self:
            return self.read(f"{name}.bias").float()
        return torch.zeros(len(self._weight(name, transposed)))

    def _weight(self, name: str, transposed: bool) -> Tensor:
        weight = self.read(f"{name}.weight")
        return weight.t() if transposed else weight

    def _product(
        self,
        arithmetic: Arithmetic,
        names: tuple[str, ...],
        parts: list[Tensor],
        bias: Tensor | None,
        activation: str,
        block: int,
    ) -> Linear:
        bias = None if bias is None else bias.to(self.device, arithmetic.dtype)
        if not arithmetic.quantized or parts[0].shape[1] % block:
            return arithmetic.linear(self._joined(names, parts, arithmetic.dtype), bias, activation)
        integers, scales, factors = self._converted(
            names, parts, ("balanced int8", block), partial(quantize, block=block)
        )
        linear = PrepackedInt8Linear if arithmetic.prepacked else Int8Linear
        return linear(integers, scales, factors, block, bias, activation)

    def _joined(self, names: tuple[str, ...], parts: list[Tensor], dtype: torch.dtype) -> Tensor:
        first = parts[0]
        if len(parts) == 1 and (first.device, first.dtype) == (self.device, dtype) and first.is_contiguous():
            return first
        return self._converted(names, parts, dtype, lambda weight: (weight.to(self.device, dtype).contiguous(),))[0]

    def _converted(
        self, names: tuple[str, ...], parts: list[Tensor], form: object, convert: Callable[[Tensor], tuple[Tensor, ...]]
    ) -> tuple[Tensor, ...]:
        """`convert` of the parts side by side. `form` tells it from their other conversions."""

        def make() -> tuple[Tensor, ...]:
            return convert(torch.cat(parts) if len(parts) > 1 else parts[0])

        if not self.arithmetic.shared:
            return make()
        return shared_tensors(self._model, (names, form, list(map(_fingerprint, parts))), make)


def _fingerprint(weight: Tensor) -> tuple[object, ...]:
    """From a few rows. Two backends, or two releases, may use one name for a weight that they derive differently."""
    sample = weight[:: max(len(weight) // 4, 1)].float().contiguous()
    return *weight.shape, zlib.crc32(sample.numpy().data)
