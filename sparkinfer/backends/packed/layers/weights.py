"""Reads a prepared model's tensors, and makes products of them."""

import torch
from safetensors import safe_open
from torch import Tensor

from sparkinfer.backends.packed.layers.int8 import Int8Linear
from sparkinfer.backends.packed.layers.linear import Linear
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import WEIGHTS_FILE


class Weights:
    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype, linear: type[Linear]) -> None:
        self.device, self.dtype = device, dtype
        self.quantized = linear is Int8Linear
        self._path, self._linear = model.folder / WEIGHTS_FILE, linear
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

    def linear(self, *names: str, activation: str = "none", shift: Tensor | None = None) -> Linear:
        """The named layers side by side as one product, for an input that is too large by `shift`."""
        weight, bias = self._joined(names)
        if shift is not None:
            bias -= weight.float() @ shift
        return self._linear(self.place(weight), self.place(bias), activation)

    def residual_linear(self, name: str) -> Linear:
        """A product for `Linear.add_to`. It leaves out the layer's bias, which the caller adds elsewhere."""
        return self._linear(self.place(self.read(f"{name}.weight")), None)

    def head(self, name: str, activation: str = "none") -> Linear:
        """A small last product, which is never quantized."""
        weight, bias = self._joined([name])
        return Linear(self.place(weight), self.place(bias), activation)

    def bias(self, name: str) -> Tensor:
        """A layer's bias at float32 on the CPU, or zeros if it has none."""
        if f"{name}.bias" in self:
            return self.read(f"{name}.bias").float()
        return torch.zeros(len(self.read(f"{name}.weight")))

    def _joined(self, names: tuple[str, ...] | list[str]) -> tuple[Tensor, Tensor]:
        parts = [self.read(f"{name}.weight") for name in names]
        return torch.cat(parts) if len(parts) > 1 else parts[0], torch.cat([self.bias(name) for name in names])
