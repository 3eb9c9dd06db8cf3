"""The columns of a Spark batch: which rows are worth computing, and how large each is."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from sparkinfer.errors import OptionError
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Columns, Task, has_content

FIRST_COLUMN = "<the first column passed>"
"""How advice names the input, whose own name the runner does not know."""
MOST_CHARACTERS = 10_000_000
MOST_BYTES = 500_000_000
_CHARACTERS_A_FILE = 4096
"""Models resize what they read, so a file counts as a page of text, whatever its size."""


class Inputs(ABC):
    """Equal rows may be merged. Apart from `distinct_of`, everything here is about the distinct rows."""

    chunk_size: ClassVar[int]
    """How much is encoded at once, in the unit of `sizes`."""

    distinct_of: Array
    """For each row of the Spark batch, its number among the distinct rows."""
    null: Array
    blank: Array
    sizes: Array
    refused: dict[int, str]
    """The cause for each row that is neither null nor blank, and cannot be given to the task."""

    @abstractmethod
    def columns(self, rows: Sequence[int]) -> Columns:
        """These rows, given in ascending order, as the task encodes them."""

    @abstractmethod
    def advice(self, row: int) -> str:
        """What the user can do about this row's failure."""


def read_inputs(task: Task[Any], columns: Columns) -> Inputs:
    return _ArrayInputs(columns) if task.reads == "array" else _TextInputs(task, columns)


class _TextInputs(Inputs):
    """Strings, or the bytes of files."""

    chunk_size = 1 << 18

    def __init__(self, task: Task[Any], columns: Columns) -> None:
        rows = list(zip(*columns, strict=True))
        if task.samples:  # Each row gets a draw of its own.
            self.distinct_of = np.arange(len(rows))
        else:
            numbers: dict[tuple[Any, ...], int] = {}
            self.distinct_of = np.array([numbers.setdefault(row, len(numbers)) for row in rows], np.int64)
            rows = list(numbers)
        self._columns: Columns = list(zip(*rows, strict=True))
        self.null = np.array([None in row for row in rows], bool)
        self.blank = np.zeros(len(rows), bool)
        for column in task.text_columns(self._columns):
            self.blank |= np.array([isinstance(value, str) and not has_content(value) for value in column], bool)
        self.refused = {}
        self.sizes = np.zeros(len(rows), np.int64)
        if task.reads == "binary":
            self._measure(bytes, MOST_BYTES, "bytes")
            self.sizes[:] = _CHARACTERS_A_FILE
        else:
            self._measure(str, MOST_CHARACTERS, "characters")
            self.sizes += task.prompt_tokens // 8  # Which keeps a chunk to a few million tokens.

    def _measure(self, kind: type[str] | type[bytes], limit: int, unit: str) -> None:
        filled = ~(self.null | self.blank)
        for column in self._columns:
            # Text that is not UTF-8 arrives as bytes.
            sizes = np.array([len(value) if isinstance(value, kind) else -1 for value in column], np.int64)
            for row in np.flatnonzero(filled & ((sizes < 0) | (sizes > limit))).tolist():
                too_large = f"The row has {sizes[row]:,} {unit}, and the limit is {limit:,}."
                self.refused.setdefault(row, too_large if sizes[row] > 0 else "The text is not valid UTF-8.")
            self.sizes += sizes

    def columns(self, rows: Sequence[int]) -> Columns:
        return [[column[row] for row in rows] for column in self._columns]

    def advice(self, row: int) -> str:
        first = self._columns[0][row]
        digest = hashlib.sha256(first.encode(errors="replace") if isinstance(first, str) else first).hexdigest()
        return (
            f"To find the row, filter on sha2({FIRST_COLUMN}, 256) LIKE '{digest[:16]}%'. "
            "To go on without it, pass on_error='null' or 'report'."
        )


class _ArrayInputs(Inputs):
    """Arrow arrays of numbers, which never become Python objects. Comparing rows would cost more than it saves."""

    chunk_size = 64 << 20

    def __init__(self, columns: Sequence[pa.Array]) -> None:
        for position, column in enumerate(columns, start=1):
            if not _holds_numbers(column.type):
                raise OptionError(f"Column {position} is {column.type}, and the engine needs arrays of numbers.")
        count = len(columns[0])
        self._columns = columns
        self.distinct_of = np.arange(count)
        self.null = np.any([column.is_null().to_numpy(zero_copy_only=False) for column in columns], axis=0)
        self.blank = np.zeros(count, bool)
        self.refused = {}
        mean_bytes = sum(column.nbytes for column in columns) // max(count, 1)
        self.sizes = np.full(count, mean_bytes)

    def columns(self, rows: Sequence[int]) -> Columns:
        if rows[-1] - rows[0] + 1 == len(rows):
            return [column.slice(rows[0], len(rows)) for column in self._columns]
        # Arrow's `take` copies a list value by value, which is slow for rows as large as images.
        numbers = np.array(rows)
        gaps = np.diff(numbers) > 1
        runs = list(zip(numbers[np.r_[True, gaps]].tolist(), numbers[np.r_[gaps, True]].tolist(), strict=True))
        return [pa.concat_arrays([column[first : last + 1] for first, last in runs]) for column in self._columns]

    def advice(self, row: int) -> str:
        return "To go on without such rows, pass on_error='null'."


def _holds_numbers(kind: pa.DataType) -> bool:
    while pa.types.is_list(kind) or pa.types.is_large_list(kind):
        kind = kind.value_type
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind in (pa.bool_(), pa.null()))
