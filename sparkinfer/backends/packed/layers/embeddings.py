"""From token ids to a stack's first hidden states."""

from torch import Tensor
from torch.nn.functional import embedding

from sparkinfer.backends.packed import blueprint
from sparkinfer.backends.packed.layers.norms import load_norm
from sparkinfer.backends.packed.layers.weights import Weights
from sparkinfer.sequences import Array, Sequences


class Embeddings:
    def __init__(self, described: blueprint.Embeddings, weights: Weights) -> None:
        self._described, self._dtype = described, weights.dtype
        self._words = weights.table(saved_name(described.words, weights))
        self._positions, self._types = (
            weights.table(f"{name}.weight") if name else None for name in (described.positions, described.types)
        )
        self._normalize = load_norm(described.norm, weights) if described.norm else None
        self._project = weights.head(described.projection) if described.projection else None

    def __call__(self, ids: Tensor, position_ids: Tensor, types: Tensor | None = None) -> Tensor:
        x = embedding(ids, self._words)
        if not x.is_cuda:
            x = x.float()  # A CPU's tables are as they were stored.
        if self._described.scale != 1:
            x *= self._described.scale
        if self._positions is not None:
            x += embedding(position_ids, self._positions)
        if self._types is not None and types is not None:
            x += embedding(types, self._types)
        x = x.to(self._dtype)
        if self._normalize:
            x = self._normalize(x)
        return self._project(x) if self._project else x

    def position_ids(self, batch: Sequences) -> Array:
        """The row of the positions' table for each token."""
        first, padding = self._described.first_position, self._described.padding_id
        if padding is None:
            return batch.positions() + first
        # As in transformers, a literal "<pad>" in the text takes no position.
        real = batch.ids != padding
        counted = real.cumsum()
        in_earlier_sequences = (counted - real)[batch.starts].repeat(batch.lengths)
        ids: Array = (counted - in_earlier_sequences) * real + first - 1
        return ids


def saved_name(layers: tuple[str, ...], weights: Weights) -> str:
    return next(f"{layer}.weight" for layer in layers if f"{layer}.weight" in weights)
