"""Takes inputs through a loaded model, and recovers from the failures of a batch."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparkinfer.backends.base import OVERFLOWED, LoadedModel, Request
from sparkinfer.errors import DeviceError, EngineError, ModelError, RowError
from sparkinfer.logs import warn_once
from sparkinfer.runner.batching import batches, by_group
from sparkinfer.runner.counters import Counters
from sparkinfer.runner.loaded import Overflows
from sparkinfer.sequences import Array, Batch, ranges, starts_of

_OUT_OF_MEMORY = re.compile("out of memory|can't allocate|failed to allocate|bad_alloc|alloc_failed", re.I)

Wait = Callable[[], tuple[Array, dict[int, str]]]
"""Gives the outputs, and the cause for each input that failed. The outputs of those mean nothing."""
_Begun = tuple[Callable[[], Array] | Exception, float]
"""How to wait for a batch, or why it could not begin; and the seconds spent on it so far."""


@dataclass
class _Work:
    inputs: Batch
    outputs: Array | None = None
    failures: dict[int, str] = field(default_factory=dict)


@dataclass
class BatchExecutor:
    model: LoadedModel[Any]
    request: Request
    per_token: bool
    """Whether an input has as many outputs as its length, in place of one."""
    max_rows: int | None
    known_good: Callable[[], Batch]
    float32_fallback: Callable[[], "BatchExecutor"] | None
    """Where to redo the inputs that overflow a narrower precision, or are too close for it to call."""
    overflows: Overflows
    counters: Counters

    def start(self, inputs: Batch, margins: Callable[[Array], Array] | None = None) -> Wait:
        """Begins all the batches. The outputs come in the order of `inputs`. `margins` is the task's method."""
        if self.overflows.are_the_rule and self.float32_fallback:
            return self.float32_fallback().start(inputs)
        work = _Work(inputs)
        begun = [(batch, self._begin(work, batch)) for batch in self._batches(work, np.arange(len(inputs)))]

        def finish() -> tuple[Array, dict[int, str]]:
            for batch, wait in begun:
                self._collect(work, batch, wait)
            if work.outputs is None:
                return np.empty(0, object), work.failures
            self._redo_overflows(work, work.outputs)
            if margins and self.model.close_call_margin:
                self._redo(work, np.flatnonzero(~(margins(work.outputs) >= self.model.close_call_margin)))
            return work.outputs, work.failures

        return finish

    def _batches(self, work: _Work, chosen: Array) -> list[Array]:
        limits = self.model.limits(self.request)
        tokens, rows = _least(limits.tokens, self.model.tokens_that_fit), _least(limits.rows, self.max_rows)
        return [
            group[batch]
            for group in by_group(chosen, work.inputs.groups)
            for batch in batches(work.inputs.lengths[group], tokens, rows, self.model.pads)
        ]

    def _begin(self, work: _Work, batch: Array) -> _Begun:
        began = time.perf_counter()
        try:
            return self.model.start(work.inputs.take(batch), self.request), time.perf_counter() - began
        except Exception as error:
            return error.with_traceback(None), 0.0  # Its frames hold the batch's tensors.

    def _collect(self, work: _Work, batch: Array, begun: _Begun) -> None:
        (wait, seconds), began = begun, time.perf_counter()
        if not isinstance(wait, Exception):
            try:
                outputs = wait()
            except Exception as error:
                wait = error.with_traceback(None)
            else:
                lengths = work.inputs.lengths[batch]
                tokens = int(lengths.sum())
                padding = int(lengths[0]) * len(lengths) - tokens if self.model.pads else 0
                self.counters.count_batch(seconds + time.perf_counter() - began, tokens, padding)
                self._store(work, batch, outputs)
                return
        self._recover(work, batch, wait)

    def _recover(self, work: _Work, batch: Array, error: Exception) -> None:
        out_of_memory = isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
        if out_of_memory:
            self.model.release_memory()
        elif isinstance(error, DeviceError | EngineError):
            raise error
        lengths = work.inputs.lengths[batch]
        if len(batch) == 1:
            # This raises if the fault is the model's or the device's, which must not pass for a row's.
            filler = self.model.start(self.known_good(), self.request)()
            self._store(work, batch, filler[:1].repeat(lengths[0] if self.per_token else 1, axis=0))
            cause = work.inputs.too_large(int(batch[0]))
            if not out_of_memory:
                cause = str(error) if isinstance(error, RowError) else f"The model raised {error!r}."
            work.failures[int(batch[0])] = cause
            return
        if out_of_memory:
            self.counters.memory_retries += 1
            used = lengths.max() * len(lengths) if self.model.pads else lengths.sum()
            self.model.tokens_that_fit = _least(self.model.tokens_that_fit, max(int(used) // 2, 1))
        for part in self._batches(work, batch) if out_of_memory else np.array_split(batch, 2):
            self._collect(work, part, self._begin(work, part))

    def _store(self, work: _Work, batch: Array, outputs: Array) -> None:
        lengths = work.inputs.lengths
        if work.outputs is None:
            count = int(lengths.sum()) if self.per_token else len(work.inputs)
            work.outputs = np.empty((count, *outputs.shape[1:]), outputs.dtype)
        work.outputs[ranges(starts_of(lengths)[batch], lengths[batch]) if self.per_token else batch] = outputs

    def _redo_overflows(self, work: _Work, outputs: Array) -> None:
        chosen = self._overflowed(work, outputs)
        if self.float32_fallback is not None:
            if self.model.precision == "float16":
                self._count_overflows(len(chosen), len(work.inputs))
            self._redo(work, chosen)
        elif len(chosen):
            if not np.isfinite(self.model.start(self.known_good(), self.request)()).all():
                raise ModelError("The model gives NaN or infinity even for a known-good row. Check its weights.")
            work.failures |= dict.fromkeys(chosen.tolist(), "The model gave NaN or infinity.")

    def _overflowed(self, work: _Work, outputs: Array) -> Array:
        """The inputs that have an output which is not finite. Such numbers become zero."""
        if outputs.dtype == object:
            return np.flatnonzero([output is OVERFLOWED for output in outputs])
        finite = np.isfinite(outputs)
        if finite.all():
            return np.empty(0, np.int64)
        broken = ~finite.all(axis=1)
        outputs[broken] = 0
        if self.per_token:
            broken = np.logical_or.reduceat(broken, starts_of(work.inputs.lengths))
        return np.flatnonzero(broken)

    def _count_overflows(self, overflowed: int, total: int) -> None:
        self.overflows.count(overflowed, total)
        if self.overflows.are_the_rule:
            warn_once(
                "float16 dropped",
                "Most rows of a batch overflowed float16, so this worker runs the model in float32 from now on. "
                "On a GPU from Ampere on, precision='bfloat16' is faster.",
            )

    def _redo(self, work: _Work, chosen: Array) -> None:
        if not len(chosen) or self.float32_fallback is None:
            return
        redone, failures = self.float32_fallback().start(work.inputs.take(chosen))()
        self._store(work, chosen, redone)
        work.failures |= {int(chosen[i]): cause for i, cause in failures.items()}


def _least(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)
