"""Takes chunks of rows through a task and its model, and finds the rows on which the task fails."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from sparkinfer.errors import OptionError, RowError
from sparkinfer.runner import tokens
from sparkinfer.runner.counters import Counters
from sparkinfer.runner.executor import BatchExecutor, Wait
from sparkinfer.runner.rows import Rows
from sparkinfer.sequences import Array, Sequences
from sparkinfer.tasks.base import Encoded, Refusal, Task
from sparkinfer.tasks.text_output import TextOutputTask

_Encode = Callable[[], Encoded[Any]]


@dataclass
class ChunkProcessor:
    """A chunk is a list of row numbers. The task numbers rows by their place in it."""

    task: Task[Any]
    rows: Rows
    executor: BatchExecutor | None
    """None where no model runs, as in chunking."""
    counters: Counters
    seeds: Array | None = None
    """One for each row, if the task has a seed."""

    def process_all(self) -> None:
        """A GPU works on one chunk while the next is encoded and the last is decoded."""
        finish_previous: Callable[[], None] = _nothing
        for chunk, encode in self._encodings():
            finish = self._start(chunk, encode)
            finish_previous()
            finish_previous = finish
        finish_previous()

    def _encodings(self) -> Iterator[tuple[list[int], _Encode | None]]:
        """Each chunk, and how to get it if it is encoded ahead. Then any backend works while the next is."""
        chunks = list(self.rows.chunks())
        if len(chunks) < 2 or not self.task.encodes_ahead:
            yield from ((chunk, None) for chunk in chunks)
            return
        with ThreadPoolExecutor(1) as ahead:
            begun = ahead.submit(self._encode, chunks[0])
            for chunk, following in pairwise(chunks):
                current, begun = begun, ahead.submit(self._encode, following)
                yield chunk, current.result
            yield chunks[-1], begun.result

    def _encode(self, chunk: list[int]) -> Encoded[Any]:
        return self.task.encode(self.rows.inputs.columns(chunk))

    def _start(self, chunk: list[int], encode: _Encode | None = None) -> Callable[[], None]:
        """Encodes the rows and begins their batches. The function returned stores their results."""
        if not chunk:
            return _nothing
        try:
            encoded = encode() if encode else self._encode(chunk)
            self._check(encoded)
        except Refusal as refusal:
            self._fail(chunk, refusal.causes)
            others, rest = [row for place, row in enumerate(chunk) if place not in refusal.causes], refusal.rest
            return self._start(others, (lambda: rest) if rest else None)
        except Exception as error:
            return partial(self._bisect, chunk, error)
        return partial(self._finish, chunk, encoded, self._compute(encoded, chunk))

    def _check(self, encoded: Encoded[Any]) -> None:
        if isinstance(encoded.batch, Sequences):
            tokens.refuse_foreign_ids(encoded.batch, encoded.owners, self.task.spec.config.get("vocab_size"))

    def _compute(self, encoded: Encoded[Any], chunk: list[int] | None = None) -> Wait:
        if self.executor is None:
            return lambda: (np.empty(0), {})
        batch = encoded.batch
        if isinstance(batch, Sequences):
            tokens.count_tokens(batch, self.task.unknown_id, self.counters)
            if isinstance(self.task, TextOutputTask):
                seeds = None if self.seeds is None or chunk is None else self.seeds[chunk][encoded.owners]
                return tokens.start_generating(self.executor, self.task, batch, seeds, self.counters)
        return self.executor.start(batch, partial(self.task.margins, encoded))

    def _finish(self, chunk: list[int], encoded: Encoded[Any], wait: Wait) -> None:
        causes: dict[int, str] = {}
        results: pa.Array | None = None
        while results is None:  # A task may ask for several rounds.
            outputs, failed_inputs = wait()
            causes |= {int(encoded.owners[index]): cause for index, cause in failed_inputs.items()}
            try:
                following = self.task.follow_up(encoded, outputs)
                if following is None:
                    results = self.task.decode(encoded, outputs)
                else:
                    self._check(following)
            except OptionError:
                raise
            except Exception as error:
                self._bisect(chunk, error)
                return
            if following is not None:
                encoded, wait = following, self._compute(following, chunk)
        self.rows.store(chunk, results, encoded.cut)
        self.counters.fallback_sentences += encoded.fallbacks
        self._fail(chunk, encoded.failures | causes)

    def _bisect(self, chunk: list[int], error: Exception) -> None:
        """The task raised `error` on this chunk. Halves it until the rows at fault stand alone."""
        if len(chunk) > 1:
            middle = len(chunk) // 2
            for half in (chunk[:middle], chunk[middle:]):
                self._start(half)()
            return
        self._run_known_good(len(self.rows.inputs.columns(chunk)))
        # Other libraries quote the text in their messages.
        cause = str(error) if isinstance(error, RowError) else f"The text raised {type(error).__name__}."
        self.rows.fail(chunk[0], cause)

    def _run_known_good(self, column_count: int) -> None:
        """Raises if the fault is the task's or the model's, which must not pass for a row's."""
        encoded = self.task.encode(self.task.known_good(column_count))
        outputs, _ = self._compute(encoded)()
        if self.task.follow_up(encoded, outputs) is None:
            self.task.decode(encoded, outputs)

    def _fail(self, chunk: list[int], causes: dict[int, str]) -> None:
        for place, cause in causes.items():
            self.rows.fail(chunk[place], cause)


def _nothing() -> None:
    pass
