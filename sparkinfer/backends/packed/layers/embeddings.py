"""From token ids to a stack's first hidden states."""

import numpy as np
import torch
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
        self._positions = None
        if described.sinusoids and f"{described.positions}.weight" not in weights:
            table = _sinusoids(described.sinusoids, self._words.shape[1], described.padding_id)
            self._positions = table if weights.device.type == "cpu" else weights.place(table)
        elif described.positions:
            self._positions = weights.table(f"{described.positions}.weight")
        self._types = weights.table(f"{described.types}.weight") if described.types else None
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
        if self._described.padding_id is None:
            return self.position_ids_at(batch.ids, batch.positions())
        # As in transformers, a literal "<pad>" in the text takes no position.
        real = batch.ids != self._described.padding_id
        counted = real.cumsum()
        in_earlier_sequences = (counted - real)[batch.starts].repeat(batch.lengths)
        return self.position_ids_at(batch.ids, counted - in_earlier_sequences - 1)

    def position_ids_at(self, ids: Array, places: Array) -> Array:
        first, padding = self._described.first_position, self._described.padding_id
        return places + first if padding is None else np.where(ids == padding, first - 1, places + first)


def _sinusoids(described: blueprint.Sinusoids, width: int, padding_id: int | None) -> Tensor:
    frequencies = 10000.0 ** (-torch.arange(width // 2, dtype=torch.float64) / described.steps)
    angles = torch.arange(described.count)[:, None] * frequencies
    table = torch.cat([angles.sin(), angles.cos()], dim=1).float()
    if padding_id is not None:
        table[padding_id] = 0
    return table


def saved_name(layers: tuple[str, ...], weights: Weights) -> str:
    return next(f"{layer}.weight" for layer in layers if f"{layer}.weight" in weights)
