"""The attention layers: their projections. A `Context` decides which keys each query meets."""

from abc import ABC, abstractmethod

from torch import Tensor

from sparkinfer.backends.packed import blueprint
from sparkinfer.backends.packed.layers import positions
from sparkinfer.backends.packed.layers.attention_kernels import Pattern
from sparkinfer.backends.packed.layers.norms import ResidualNorm, load_norm
from sparkinfer.backends.packed.layers.weights import Weights


class Context(ABC):
    """One pass of packed tokens through a stack. Queries, keys and values are (tokens, heads, head size)."""

    def __init__(self, places: Tensor) -> None:
        """`places` tells where each token stands in its sequence."""
        self._places = places
        self._rotations: dict[positions.Rotary, positions.Rotation] = {}

    @abstractmethod
    def attend(self, layer: "SelfAttention", query: Tensor, key: Tensor, value: Tensor, one_query: bool) -> Tensor:
        """With `one_query`, each sequence has only the query of the token that the head reads."""

    @abstractmethod
    def attend_to_source(self, layer: "SourceAttention", query: Tensor, one_query: bool) -> Tensor: ...

    def rotation(self, rotary: positions.Rotary) -> positions.Rotation:
        if rotary not in self._rotations:
            self._rotations[rotary] = rotary.rotation(self._places)
        return self._rotations[rotary]


class SelfAttention:
    def __init__(
        self,
        described: blueprint.Attention,
        norm: ResidualNorm,
        weights: Weights,
        pattern: Pattern,
        rotary: positions.Rotary | None,
        narrows: bool,
    ) -> None:
        """`narrows` tells that this layer's output is read at only one token of each sequence."""
        self.pattern, self.narrows = pattern, narrows
        self.heads, self.head_size = described.heads, described.head_size
        self.key_heads = described.key_heads or described.heads
        self._norm, self._rotary = norm, rotary
        names = list(described.projections)
        self._query = weights.linear(names.pop(0), shift=norm.shift) if narrows and len(names) > 1 else None
        self._project = weights.linear(*names, shift=norm.shift, transposed=described.transposed)
        self._head_norms = [load_norm(head_norm, weights) for head_norm in described.head_norms or ()]
        self._output = weights.residual_linear(described.output, described.transposed)

    def __call__(self, x: Tensor, context: Context, read: Tensor | None = None) -> Tensor:
        """`read` has the index of each sequence's one token, if this layer narrows."""
        residual, query, key, value = self.project(x, context, read)
        attended = context.attend(self, query, key, value, one_query=read is not None)
        return self._output.add_to(residual, attended.flatten(1))

    def project(self, x: Tensor, context: Context, read: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The residual, the queries, the keys and the values."""
        residual, x = self._norm(x)
        projected = self._project(x).unflatten(1, (-1, self.head_size))
        query, key, value = projected.tensor_split([-2 * self.key_heads, -self.key_heads], dim=1)
        if read is not None:
            residual = residual.index_select(0, read)
            if self._query:
                query = self._query(x.index_select(0, read)).unflatten(1, (-1, self.head_size))
            else:
                query = query.index_select(0, read)
        if self._head_norms:
            query, key = self._head_norms[0](query), self._head_norms[1](key)
        if self._rotary:
            cosines, sines = context.rotation(self._rotary)
            key = positions.rotate(key, (cosines, sines))
            if read is not None:
                cosines, sines = cosines.index_select(0, read), sines.index_select(0, read)
            query = positions.rotate(query, (cosines, sines))
        return residual, query, key, value


class SourceAttention:
    """A decoder's attention to the encoder's output."""

    def __init__(self, described: blueprint.Attention, norm: ResidualNorm, weights: Weights, pattern: Pattern) -> None:
        self.pattern, self.head_size = pattern, described.head_size
        self._norm = norm
        self._query = weights.linear(described.projections[0], shift=norm.shift)
        self._key_value = weights.linear(*described.projections[1:])
        self._output = weights.residual_linear(described.output)

    def keys_and_values(self, source: Tensor) -> tuple[Tensor, ...]:
        return self._key_value(source).view(len(source), 2, -1, self.head_size).unbind(1)

    def __call__(self, x: Tensor, context: Context, one_query: bool = False) -> Tensor:
        residual, x = self._norm(x)
        attended = context.attend_to_source(self, self._query(x).unflatten(1, (-1, self.head_size)), one_query)
        return self._output.add_to(residual, attended.flatten(1))
