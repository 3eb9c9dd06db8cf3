"""One batch of rows: which need computing, and how their results go back in order."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sparkinfer.errors import RowError
from sparkinfer.options import OnError
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Columns, Task, has_content

_NULL, _BLANK = range(2)

MOST_CHARACTERS = 10_000_000
MOST_BYTES = 500_000_000


def result_type(task: Task[Any], on_error: OnError) -> pa.DataType:
    if on_error != "report":
        return task.result_type
    return pa.struct([("result", task.result_type), ("error", pa.string()), ("truncated", pa.bool_())])


class Rows:
    """Rows are numbered here among the distinct ones. Where the task samples, every row is distinct."""

    def __init__(self, task: Task[Any], columns: Columns, on_error: OnError) -> None:
        self._task, self._on_error = task, on_error
        self._distinct = list(zip(*columns, strict=True))
        self._distinct_of = np.arange(len(self._distinct))
        if not task.samples:
            numbers: dict[tuple[Any, ...], int] = {}
            self._distinct_of = np.array([numbers.setdefault(row, len(numbers)) for row in self._distinct], np.int64)
            self._distinct = list(numbers)
        self._columns: Columns = list(zip(*self._distinct, strict=True))
        self._null = np.array([None in row for row in self._distinct], bool)
        wanted = ~self._null
        for column in task.text_columns(self._columns):
            wanted &= np.array([not isinstance(x, str) or bool(has_content(x)) for x in column], bool)

        # Each row points into the results so far, which begin with those for a null and for a blank.
        self._slots = np.where(self._null, _NULL, _BLANK)
        self._results: list[pa.Array] = [task.null_and_blank]
        self._stored = len(task.null_and_blank)
        self._cut = np.zeros(len(self._distinct), bool)
        self.errors: dict[int, str] = {}

        kind, limit = (bytes, MOST_BYTES) if task.binary else (str, MOST_CHARACTERS)
        self._sizes = np.zeros(len(self._distinct), np.int64)
        for column in self._columns:
            sizes = np.array([len(x) if isinstance(x, kind) else -1 for x in column], np.int64)
            for row in np.flatnonzero(wanted & ((sizes < 0) | (sizes > limit))).tolist():
                wanted[row] = False
                unit = "bytes" if task.binary else "characters"
                too_large = f"The row has {sizes[row]:,} {unit}, and the limit is {limit:,}."
                self.fail(row, too_large if sizes[row] > 0 else "The text is not valid UTF-8.")
            self._sizes += sizes
        self.wanted: list[int] = np.flatnonzero(wanted).tolist()
        """The distinct rows that are to be computed."""

    def columns(self, rows: Sequence[int]) -> Columns:
        return [[column[row] for row in rows] for column in self._columns]

    def sizes(self) -> list[int]:
        """The characters in each wanted row. A file counts as a page, whatever its size."""
        return [4096] * len(self.wanted) if self._task.binary else self._sizes[self.wanted].tolist()

    def store(self, rows: Sequence[int], results: pa.Array, cut: Array) -> None:
        self._slots[rows] = np.arange(self._stored, self._stored + len(rows))
        self._cut[rows] = cut
        self._results.append(results)
        self._stored += len(rows)

    def fail(self, row: int, cause: str) -> None:
        if self._on_error == "raise":
            first = self._distinct[row][0]
            raw = first.encode(errors="replace") if isinstance(first, str) else first
            digest = hashlib.sha256(raw).hexdigest()[:16]
            raise RowError(
                f"{cause} To find the row, filter on sha2(<the first column passed>, 256) LIKE '{digest}%'. "
                "To go on without it, pass on_error='null' or 'report'."
            ) from None
        self._slots[row], self._cut[row] = _NULL, False
        self.errors[row] = cause

    def counts(self) -> tuple[int, int, int]:
        """The nulls, failures and cuts, with repeats counted."""
        failures = np.isin(self._distinct_of, list(self.errors)).sum() if self.errors else 0
        nulls, cuts = (np.count_nonzero(flags[self._distinct_of]) for flags in (self._null, self._cut))
        return int(nulls), int(failures), int(cuts)

    def results(self) -> pa.Array:
        slots = self._slots[self._distinct_of]
        in_order = len(self._results) == 2 and np.array_equal(slots, np.arange(2, self._stored))
        results = self._results[1] if in_order else pa.concat_arrays(self._results).take(pa.array(slots))
        if self._on_error != "report":
            return results
        errors = pa.array([self.errors.get(row) for row in self._distinct_of.tolist()], pa.string())
        cut = pa.array(self._cut[self._distinct_of], mask=self._null[self._distinct_of])
        return pa.StructArray.from_arrays([results, errors, cut], fields=list(result_type(self._task, "report")))
