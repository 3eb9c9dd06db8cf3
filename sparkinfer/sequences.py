"""What a batch holds. Token sequences lie end to end in one array, so that no step loops over tokens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Batch(Protocol):
    """Inputs that the runner can weigh, sort and divide."""

    @property
    def lengths(self) -> Array:
        """The cost of each input, in tokens or their like."""

    @property
    def groups(self) -> Array | None:
        """A number for each input, where only those of one number can run together."""

    def __len__(self) -> int: ...

    def take(self, chosen: Array) -> Self: ...

    def too_large(self, index: int) -> str:
        """What to tell the user if this input alone does not fit in memory."""


BatchType = TypeVar("BatchType", bound=Batch)


def starts_of(lengths: Array) -> Array:
    """Where each run begins when runs of these lengths lie end to end."""
    starts: Array = lengths.cumsum() - lengths
    return starts


def ranges(starts: Array, lengths: Array) -> Array:
    """The indices of every range [start, start + length), end to end."""
    indices: Array = (starts - starts_of(lengths)).repeat(lengths)
    indices += np.arange(len(indices))
    return indices


@dataclass(frozen=True)
class Sequences:
    ids: Array
    lengths: Array
    types: Array | None = None
    """Which text of a pair each token belongs to, for the models that read it."""
    per_row: Mapping[str, Array] = field(default_factory=dict)
    """What else travels with each sequence, by name: its "seed" for sampling, say."""
    groups = None

    @classmethod
    def of(cls, rows: Sequence[Iterable[int]]) -> "Sequences":
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))  # type: ignore[arg-type]
        return cls(np.fromiter(chain.from_iterable(rows), np.int32, lengths.sum()), lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> Array:
        return starts_of(self.lengths)

    def bounds(self) -> Array:
        """Where each sequence starts, and where the last ends, as attention kernels take them."""
        bounds = np.zeros(len(self) + 1, np.int32)
        self.lengths.cumsum(out=bounds[1:])
        return bounds

    def positions(self) -> Array:
        """Each token's place in its own sequence."""
        return ranges(np.zeros_like(self.lengths), self.lengths)

    def token_indices(self, chosen: Array) -> Array:
        return ranges(self.starts[chosen], self.lengths[chosen])

    def take(self, chosen: Array) -> "Sequences":
        if len(chosen) == len(self) == 1:
            return self
        tokens = self.token_indices(chosen)
        types = None if self.types is None else self.types[tokens]
        per_row = {name: values[chosen] for name, values in self.per_row.items()}
        return Sequences(self.ids[tokens], self.lengths[chosen], types, per_row)

    def too_large(self, index: int) -> str:
        return f"A sequence of {self.lengths[index]} tokens does not fit in memory. Lower max_length."

    def tolist(self) -> list[list[int]]:
        ids = self.ids.tolist()
        return [ids[s : s + n] for s, n in zip(self.starts.tolist(), self.lengths.tolist(), strict=True)]

    def padded(self, pad_id: int, width: int | None = None) -> dict[str, Array]:
        """The inputs of a transformers model, padded on the right."""
        mask = np.arange(width or self.lengths.max()) < self.lengths[:, None]
        inputs = {"input_ids": np.full(mask.shape, pad_id, np.int64), "attention_mask": mask.astype(np.int64)}
        inputs["input_ids"][mask] = self.ids
        if self.types is not None:
            inputs["token_type_ids"] = np.zeros(mask.shape, np.int64)
            inputs["token_type_ids"][mask] = self.types
        return inputs


@dataclass(frozen=True)
class Items:
    """Inputs that a backend tokenizes or decodes itself."""

    values: Sequence[Any]
    lengths: Array
    """An estimate of each one's cost, in tokens."""
    groups = None

    def __len__(self) -> int:
        return len(self.values)

    def take(self, chosen: Array) -> "Items":
        return Items([self.values[index] for index in chosen], self.lengths[chosen])

    def too_large(self, index: int) -> str:
        return "The row does not fit in memory. Pass a smaller one."
