"""An engine's ranges of shapes, and how arrays are cast, split and padded to fit them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sparkinfer.errors import EngineError, EngineInputError
from sparkinfer.sequences import Array
from sparkinfer.tensors import Arrays, Shape, TensorSpec


class ShapeRange(NamedTuple):
    """The shapes that one input may take, and the one (`opt`) that the engine is tuned for."""

    min: Shape
    opt: Shape
    max: Shape

    def holds(self, shape: Shape, first_axis: int = 0) -> bool:
        return len(shape) == len(self.min) and all(
            self.min[axis] <= shape[axis] <= self.max[axis] for axis in range(first_axis, len(shape))
        )


Profile = Mapping[str, ShapeRange]


class SubBatch(NamedTuple):
    """Rows `start` to `stop` of a batch, to be run on one profile as `rows` rows."""

    profile: int
    start: int
    stop: int
    rows: int

    def take(self, array: Array) -> Array:
        # The padding repeats the last real row: a row of zeros would be fully masked, and give NaN.
        return array[np.minimum(np.arange(self.start, self.start + self.rows), self.stop - 1)]


def cast(feeds: Mapping[str, Array], inputs: Sequence[TensorSpec]) -> Arrays:
    """The feeds that `inputs` name, in their types. Floats may be rounded; nothing else may change."""
    if missing := [tensor.name for tensor in inputs if tensor.name not in feeds]:
        raise EngineError(f"The engine needs the inputs {missing}, but was given only {list(feeds)}.")
    return {tensor.name: _cast(np.asarray(feeds[tensor.name]), tensor) for tensor in inputs}


def _cast(array: Array, tensor: TensorSpec) -> Array:
    if array.dtype == tensor.dtype:
        return array
    if array.dtype.kind in "biuf":
        with np.errstate(over="ignore", invalid="ignore"):
            result = array.astype(tensor.dtype)
        changed = np.isinf(result) & np.isfinite(array) if tensor.dtype.kind == "f" else result != array
        if not changed.any():
            return result
    raise EngineInputError(
        f"The engine's input {tensor.name!r} is {tensor.dtype}, which cannot hold the {array.dtype} values "
        "given. Pass values of that type, or build the engine with a wider one."
    )


def tightest(profiles: Mapping[int, Profile], shapes: Mapping[str, Shape]) -> int | None:
    """The index of the smallest profile that holds the shapes as they are."""
    holding = [
        index
        for index, profile in profiles.items()
        if all(profile[name].holds(shape) for name, shape in shapes.items())
    ]
    return min(holding, key=lambda index: _size(profiles[index]), default=None)


def _size(profile: Profile) -> tuple[int, int]:
    # Profiles cut from one budget of tokens have equal volumes: then the one with shorter rows is tighter.
    largest = [limits.max for limits in profile.values()]
    return sum(math.prod(shape) for shape in largest), sum(math.prod(shape[1:]) for shape in largest)


def inputs_with_rows(inputs: Sequence[TensorSpec]) -> list[str]:
    """The inputs whose first axis counts rows."""
    varying = [tensor.name for tensor in inputs if tensor.shape[:1] == (-1,)]
    return varying or [tensor.name for tensor in inputs if tensor.shape]


def split(profiles: Mapping[int, Profile], shapes: Mapping[str, Shape], names: Sequence[str]) -> list[SubBatch]:
    """Cut and pad the first axis of the inputs `names` until every part fits a profile."""
    allowed_rows = {index: rows for index, profile in profiles.items() if (rows := _row_range(profile, shapes, names))}
    counts = {shapes[name][0] for name in names} if allowed_rows else set()
    if len(counts) != 1 or counts == {0}:
        raise _outside(profiles, shapes)
    (total,) = counts
    most = max(rows[-1] for rows in allowed_rows.values())
    sub_batches = []
    for start in range(0, total, most):
        wanted = min(most, total - start)
        # The least padding, and then the smallest profile.
        padded_rows, _, index = min(
            (max(rows[0], wanted), _size(profiles[index]), index)
            for index, rows in allowed_rows.items()
            if rows[-1] >= wanted
        )
        sub_batches.append(SubBatch(index, start, start + wanted, padded_rows))
    return sub_batches


def _row_range(profile: Profile, shapes: Mapping[str, Shape], names: Sequence[str]) -> range:
    """The numbers of rows that the profile takes. It is empty unless all the other axes fit."""
    others_fit = all(profile[name].holds(shape, first_axis=int(name in names)) for name, shape in shapes.items())
    if not (names and others_fit):
        return range(0)
    fewest = max(profile[name].min[0] for name in names)
    return range(max(fewest, 1), min(profile[name].max[0] for name in names) + 1)


def _outside(profiles: Mapping[int, Profile], shapes: Mapping[str, Shape]) -> EngineError:
    accepted = "; or ".join(
        ", ".join(f"{name} from {limits.min} to {limits.max}" for name, limits in profile.items())
        for profile in profiles.values()
    )
    return EngineInputError(
        f"The shapes {dict(shapes)} are outside the engine's profiles, which take {accepted}. Only the "
        "number of rows can be adjusted, and it must be the same for each input and above 0. Reshape the "
        "inputs, or build the engine with a wider profile."
    )
