"""The feed-forward layer, plain or gated."""

from torch import Tensor

from sparkinfer.backends.packed import blueprint
from sparkinfer.backends.packed.layers.linear import ACTIVATE
from sparkinfer.backends.packed.layers.norms import ResidualNorm
from sparkinfer.backends.packed.layers.weights import Weights


class FeedForward:
    def __init__(self, described: blueprint.FeedForward, norm: ResidualNorm, weights: Weights) -> None:
        first, *second = described.expand
        self._norm = norm
        # Where one product gives both the gate and the values, the activation cannot be fused into it.
        self._activate = ACTIVATE[described.activation] if described.gated and not second else None
        fused = "none" if self._activate else described.activation
        self._expand = weights.linear(first, activation=fused, shift=norm.shift, transposed=described.transposed)
        self._values = weights.linear(*second, shift=norm.shift) if second else None
        self._output = weights.residual_linear(described.output, described.transposed)

    def __call__(self, x: Tensor) -> Tensor:
        residual, x = self._norm(x)
        inner = self._expand(x)
        if self._activate:
            gate, values = inner.chunk(2, dim=1)
            inner = self._activate(gate.contiguous()).mul_(values)
        elif self._values:
            inner.mul_(self._values(x))
        return self._output.add_to(residual, inner)
