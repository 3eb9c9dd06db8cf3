"""One Spark batch of rows: which need computing, and how their results go back in order."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sparkinfer.errors import RowError
from sparkinfer.options import OnError
from sparkinfer.runner.batching import chunks
from sparkinfer.runner.inputs import read_inputs
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Columns, Task

_NULL, _BLANK, _FIRST_COMPUTED = range(3)
"""Places among the results, which begin with those for a null row and for a blank one."""


def result_type(task: Task[Any], on_error: OnError) -> pa.DataType:
    if on_error != "report":
        return task.result_type
    return pa.struct([("result", task.result_type), ("error", pa.string()), ("truncated", pa.bool_())])


class Rows:
    """Rows are numbered here among the distinct ones, so that a repeated row is computed once."""

    def __init__(self, task: Task[Any], columns: Columns, on_error: OnError) -> None:
        self._task, self._on_error = task, on_error
        self.inputs = inputs = read_inputs(task, columns)
        self.errors: dict[int, str] = {}
        self._results: list[pa.Array] = [task.null_and_blank]
        self._result_count = _FIRST_COMPUTED
        self._result_of = np.where(inputs.null, _NULL, _BLANK)
        """Each row's place among the results."""
        self._cut = np.zeros(len(inputs.null), bool)

        wanted = ~(inputs.null | inputs.blank)
        for row, cause in inputs.refused.items():
            wanted[row] = False
            self.fail(row, cause)
        self.wanted: list[int] = np.flatnonzero(wanted).tolist()
        """The rows that are to be computed."""

    def chunks(self) -> Iterator[list[int]]:
        """The wanted rows, in runs that are small enough to encode at once."""
        for chunk in chunks(self.inputs.sizes[self.wanted].tolist(), self.inputs.chunk_size):
            yield self.wanted[chunk]

    def store(self, rows: Sequence[int], results: pa.Array, cut: Array) -> None:
        self._result_of[rows] = np.arange(self._result_count, self._result_count + len(rows))
        self._cut[rows] = cut
        self._results.append(results)
        self._result_count += len(rows)

    def fail(self, row: int, cause: str) -> None:
        if self._on_error == "raise":
            error = RowError(f"{cause} {self.inputs.advice(row)}")
            error.position = int(np.argmax(self.inputs.distinct_of == row))
            raise error from None
        self._result_of[row], self._cut[row] = _NULL, False
        self.errors[row] = cause

    def counts(self) -> tuple[int, int, int]:
        """The nulls, failures and cuts, with repeats counted."""
        distinct_of = self.inputs.distinct_of
        nulls = np.count_nonzero(self.inputs.null[distinct_of])
        failures = np.count_nonzero(np.isin(distinct_of, list(self.errors))) if self.errors else 0
        return int(nulls), int(failures), int(np.count_nonzero(self._cut[distinct_of]))

    def results(self) -> pa.Array:
        """One for each row of the Spark batch, in its order."""
        distinct_of = self.inputs.distinct_of
        results = self._gather(self._result_of[distinct_of])
        if self._on_error != "report":
            return results
        errors = pa.array([self.errors.get(row) for row in distinct_of.tolist()], pa.string())
        cut = pa.array(self._cut[distinct_of], mask=self.inputs.null[distinct_of])
        return pa.StructArray.from_arrays([results, errors, cut], fields=list(result_type(self._task, "report")))

    def _gather(self, places: Array) -> pa.Array:
        _, *computed = self._results
        if len(computed) == 1 and np.array_equal(places, np.arange(_FIRST_COMPUTED, self._result_count)):
            return computed[0]  # Already in order, so nothing needs copying.
        return pa.concat_arrays(self._results).take(pa.array(places))
