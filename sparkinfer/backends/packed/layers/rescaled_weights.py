"""Weights with a factor folded in, so that it costs nothing when the model runs."""

from collections.abc import Sequence

from torch import Tensor

from sparkinfer.backends.packed.blueprint import Rescaled
from sparkinfer.backends.packed.layers.arithmetic import Arithmetic
from sparkinfer.backends.packed.layers.weights import Weights
from sparkinfer.models.prepared import Model


class RescaledWeights(Weights):
    def __init__(self, model: Model, arithmetic: Arithmetic, rescaled: Sequence[Rescaled]) -> None:
        super().__init__(model, arithmetic)
        self._factors = {
            f"{layer.name}.{part}": layer.factor
            for layer in rescaled
            for part in ["weight", *["bias"] * layer.with_bias]
        }

    def read(self, name: str) -> Tensor:
        tensor, factor = super().read(name), self._factors.get(name)
        if factor is None:
            return tensor
        if isinstance(factor, float):
            return tensor * factor
        return tensor * super().read(factor).view(-1, *[1] * (tensor.ndim - 1))
