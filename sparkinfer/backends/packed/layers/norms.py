"""Norms, alone and at the start of a residual layer."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm

from sparkinfer.backends.packed import blueprint
from sparkinfer.backends.packed.layers.weights import Weights

Normalize = Callable[[Tensor], Tensor]


def load_norm(norm: blueprint.Norm, weights: Weights, shift: Tensor | None = None) -> Normalize:
    """`shift` is added to a layer norm's output."""
    weight = weights.place(weights.read(f"{norm.name}.weight").float() + norm.weight_offset)
    if norm.root_mean_square:
        return lambda x: _rms_norm(x, weight, norm.epsilon)
    bias = weights.place(weights.bias(norm.name) + (0 if shift is None else shift))
    return lambda x: layer_norm(x, weight.shape, weight, bias, norm.epsilon)


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if x.is_cuda:
        return rms_norm(x, weight.shape, weight, epsilon)
    # On a CPU, torch's own takes five passes. Only a model that has this norm waits for Numba's import.
    from sparkinfer.backends.packed.kernels import compiling, rows

    flat = x.reshape(-1, len(weight)).float().contiguous()
    out = torch.empty_like(flat)
    kernel = compiling.compiled(rows.rms_norm, "f4[:, ::1], f4[::1], f4, f4[:, ::1]")
    kernel(flat.numpy(), weight.float().numpy(), epsilon, out.numpy())
    return out.view(x.shape).to(x.dtype)


class ResidualNorm:
    """Splits a layer's input into the residual and what the layer reads.

    The bias of the layer's last product is added to the residual here, so that the residual sum is that product's
    own accumulation. Where the residual is the norm's output the bias costs nothing: it joins the norm's, and the
    layer's first product takes `shift` out again.
    """

    def __init__(self, norm: blueprint.Norm | None, norms_first: bool, output: str, weights: Weights) -> None:
        bias = weights.read(f"{output}.bias").float() if f"{output}.bias" in weights else None
        self.shift = None if norms_first or norm is None else bias
        self._normalize = load_norm(norm, weights, self.shift) if norm else None
        self._norms_first = norms_first
        self._bias = None if bias is None or self.shift is not None else weights.place(bias)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        read = self._normalize(x) if self._normalize else x
        residual = x if self._norms_first else read
        return residual if self._bias is None else residual + self._bias, read
