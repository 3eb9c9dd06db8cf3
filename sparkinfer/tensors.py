"""A batch of named tensors, in which inputs of equal shapes are stacked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sparkinfer.sequences import Array

Shape = tuple[int, ...]
Arrays = dict[str, Array]


class TensorSpec(NamedTuple):
    """An input or output of a model. -1 in `shape` marks an axis whose size varies."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape


class TensorInput(NamedTuple):
    """What a model takes from one row. Neither shape has the batch axis."""

    name: str
    shape: Shape
    """-1 marks an axis whose size varies."""
    usual_shape: Shape


@dataclass(frozen=True)
class Tensors:
    stacks: Sequence[Arrays]
    """For each group of equal shapes, its tensors by name. Their first axis counts the group's inputs."""
    groups: Array
    """The group of each input."""
    places: Array
    """Where each input lies in its group's stack."""
    lengths: Array
    """The number of values in each input."""

    @classmethod
    def of(cls, stacks: Sequence[Arrays], members: Sequence[Array]) -> "Tensors":
        """`members` gives, for each stack, the indices of the inputs that it holds."""
        groups, places, lengths = np.empty((3, sum(map(len, members))), np.int64)
        for group, (stack, indices) in enumerate(zip(stacks, members, strict=True)):
            groups[indices] = group
            places[indices] = np.arange(len(indices))
            lengths[indices] = sum(values[0].size for values in stack.values())
        return cls(stacks, groups, places, lengths)

    @classmethod
    def of_rows(cls, rows: Sequence[Arrays]) -> "Tensors":
        """Each input's tensors have no batch axis."""
        by_shape: dict[tuple[Shape, ...], list[int]] = {}
        for index, row in enumerate(rows):
            by_shape.setdefault(tuple(values.shape for values in row.values()), []).append(index)
        members = list(by_shape.values())
        stacks = [{name: np.stack([rows[i][name] for i in group]) for name in rows[group[0]]} for group in members]
        return cls.of(stacks, list(map(np.array, members)))

    def __len__(self) -> int:
        return len(self.groups)

    def take(self, chosen: Array) -> "Tensors":
        return Tensors(self.stacks, self.groups[chosen], self.places[chosen], self.lengths[chosen])

    def too_large(self, index: int) -> str:
        return f"An input of {self.lengths[index]:,} values does not fit in memory. Pass smaller ones."

    def stacked(self) -> Arrays:
        """The tensors of a batch, whose inputs are all of one group."""
        adjacent = (np.diff(self.places) == 1).all()  # Then a view will do.
        rows = slice(self.places[0], self.places[-1] + 1) if adjacent else self.places
        return {name: values[rows] for name, values in self.stacks[self.groups[0]].items()}
