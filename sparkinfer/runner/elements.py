"""Runs a job on each element of a column of arrays, with the elements of many rows batched together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from sparkinfer.errors import OptionError, RowError
from sparkinfer.runner.batching import chunks
from sparkinfer.runner.inputs import FIRST_COLUMN
from sparkinfer.sequences import Array

ELEMENTS_AT_ONCE = 8192
"""Rows are taken together until they have this many, and a run takes at most twice as many."""
BYTES_AT_ONCE = 64 << 20

_Locate = Callable[[int], tuple[int, ...]]
"""From a value's position in a flattened column to its index in each array that holds it, outermost first."""


def array_type(element: pa.DataType, depth: int) -> pa.DataType:
    return pa.list_(array_type(element, depth - 1)) if depth else element


@dataclass(frozen=True)
class Elementwise:
    run: Callable[[pa.Array], pa.Array]
    """Gives a result for each of a plain column's values."""
    result_type: pa.DataType
    """That of one element."""

    def results(self, column: pa.Array, depth: int, locate: _Locate = lambda _: ()) -> Iterator[pa.Array]:
        """A result for each row, a few rows at a time: a whole Spark batch of arrays may be too much to hold."""
        if not depth:
            yield from self._in_pieces(column, 0, locate)
            return
        if column.null_count == len(column):  # Such a column may have no type.
            yield pa.nulls(len(column), array_type(self.result_type, depth))
            return
        if not (pa.types.is_list(column.type) or pa.types.is_large_list(column.type)):
            raise OptionError(f"each(udf) reads an array, and was given {column.type}. Call the UDF without each.")
        lengths = column.value_lengths().fill_null(0).to_numpy()
        for rows in chunks(lengths.tolist(), ELEMENTS_AT_ONCE):
            offsets = np.r_[0, lengths[rows].cumsum()].astype(np.int32)
            arrays = column[rows]
            parts = list(
                self.results(arrays.flatten(), depth - 1, partial(_locate_element, locate, rows.start, offsets))
            )
            values = parts[0] if len(parts) == 1 else pa.concat_arrays(parts)
            null = np.r_[arrays.is_null().to_numpy(zero_copy_only=False), False]
            yield pa.ListArray.from_arrays(pa.array(offsets, mask=null), values)

    def _in_pieces(self, values: pa.Array, first: int, locate: _Locate) -> Iterator[pa.Array]:
        """One row's array may be of any size, and its values are copied as they are read."""
        if not len(values):
            yield pa.array([], self.result_type)
        elif len(values) > 2 * ELEMENTS_AT_ONCE or (len(values) > 1 and values.nbytes > BYTES_AT_ONCE):
            middle = len(values) // 2
            yield from self._in_pieces(values[:middle], first, locate)
            yield from self._in_pieces(values[middle:], first + middle, locate)
        else:
            try:
                results = self.run(values)
            except RowError as error:
                if error.position is None:
                    raise
                raise _naming_the_element(error, locate(first + error.position)) from None
            yield results


def _locate_element(locate_row: _Locate, first_row: int, offsets: Array, position: int) -> tuple[int, ...]:
    row = int(offsets.searchsorted(position, "right")) - 1
    return *locate_row(first_row + row), position - int(offsets[row])


def _naming_the_element(error: RowError, indices: tuple[int, ...]) -> RowError:
    element = "<the column passed>"
    for index in indices:
        element = f"get({element}, {index})"  # Unlike [], it does not raise on a shorter array.
    place = "".join(f"[{index}]" for index in indices)
    return RowError(f"Element {place} of a row's array failed. {str(error).replace(FIRST_COLUMN, element)}")
