"""A convolution with its batch norm folded in, and the residual and ReLU that follow. Channels come last in memory."""

from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from sparkinfer.backends.packed import vision_blueprint
from sparkinfer.backends.packed.layers.linear import Linear
from sparkinfer.backends.packed.layers.trial import passes_trial
from sparkinfer.backends.packed.layers.weights import Weights

_BATCH_NORM_EPSILON = 1e-5


class Convolution:
    def __init__(self, weight: Tensor, bias: Tensor, stride: int) -> None:
        self._weight, self._bias = weight.contiguous(memory_format=torch.channels_last), bias
        self._stride, self._padding = [stride] * 2, [weight.shape[-1] // 2] * 2

    def __call__(self, x: Tensor, relu: bool = True) -> Tensor:
        x = conv2d(x, self._weight, self._bias, self._stride, self._padding)
        return x.relu_() if relu else x

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """ReLU of the sum. May overwrite `residual`."""
        return self(x, relu=False).add_(residual).relu_()


class OneDnnConvolution(Convolution):
    """In one pass. oneDNN's layout for the weight depends on the input's shape, so the first input settles it."""

    def __call__(self, x: Tensor, relu: bool = True) -> Tensor:
        activation = "relu" if relu else "none"
        result: Tensor = torch.ops.mkldnn._convolution_pointwise(x, *self._arguments(x), activation, [], "")
        return result

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        if x.dtype != self._bias.dtype:  # torch refuses that for the fused sum.
            return super().add_to(residual, x)
        add = torch.ops.mkldnn._convolution_pointwise_.binary
        total: Tensor = add(residual, x, *self._arguments(x), "add", None, "relu", [], None)
        return total

    def _arguments(self, x: Tensor) -> tuple[object, ...]:
        geometry = self._padding, self._stride, [1, 1], 1
        if not self._weight.is_mkldnn:
            self._weight = torch.ops.mkldnn._reorder_convolution_weight(self._weight, *geometry, x.shape)
        return self._weight, self._bias, *geometry


class ResidualBlock:
    def __init__(self, described: vision_blueprint.ResidualBlock, weights: Weights) -> None:
        *self._first, self._last = (load_convolution(layer, weights) for layer in described.branch)
        self._shortcut = load_convolution(described.shortcut, weights) if described.shortcut else None

    def __call__(self, x: Tensor) -> Tensor:
        """May overwrite `x`."""
        residual = self._shortcut(x, relu=False) if self._shortcut else x
        for convolve in self._first:
            x = convolve(x)
        return self._last.add_to(residual, x)


def load_convolution(described: vision_blueprint.Convolution, weights: Weights) -> Convolution:
    scale, shift, mean, variance = (
        weights.read(f"{described.norm}.{name}").float() for name in ("weight", "bias", "running_mean", "running_var")
    )
    scale = scale * (variance + _BATCH_NORM_EPSILON).rsqrt()
    weight = weights.read(f"{described.name}.weight").float() * scale[:, None, None, None]
    # The products tell whether oneDNN has instructions for this precision.
    fuses = weights.device.type == "cpu" and weights.arithmetic.linear is not Linear and _onednn_works(weights.dtype)
    weight, bias = weights.place(weight), shift - mean * scale
    if fuses:  # The bias stays in float32. It cancels much of the sum, so its rounding would show.
        return OneDnnConvolution(weight, bias, described.stride)
    return Convolution(weight, weights.place(bias), described.stride)


@cache
def _onednn_works(dtype: torch.dtype) -> bool:
    trials = partial(_trial, OneDnnConvolution), partial(_trial, Convolution)
    shapes: list[tuple[int, ...]] = [(2, 16, 9, 9), (16, 16, 3, 3), (16,)]
    return passes_trial("_convolution_pointwise", *trials, shapes, torch.device("cpu"), dtype)


def _trial(kind: type[Convolution], x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    x, weight, bias = x.contiguous(memory_format=torch.channels_last), weight / 16, bias.float()
    return kind(weight, bias, 2).add_to(kind(-weight, bias, 2)(x), x)
