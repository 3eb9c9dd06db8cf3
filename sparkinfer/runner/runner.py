"""From columns to a column of results, for every task and backend."""

import time
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from sparkinfer.backends import registry
from sparkinfer.backends.base import Backend, LoadedModel, Placement, Setup
from sparkinfer.backends.transformers.backend import Transformers
from sparkinfer.errors import OptionError
from sparkinfer.logs import log, warn_once
from sparkinfer.runner.counters import Counters
from sparkinfer.runner.executor import BatchExecutor
from sparkinfer.runner.job import Job, request_of
from sparkinfer.runner.loaded import get_or_load, overflows, unload
from sparkinfer.runner.processor import ChunkProcessor
from sparkinfer.runner.rows import Rows
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Column, Task

_NARROW_PRECISIONS = ("float16", "bfloat16", "int8")


def check_columns(task: Task[Any], count: int) -> None:
    if task.signatures and count not in map(len, task.signatures):
        wanted = " or ".join(f"({', '.join(names)})" for names in task.signatures)
        raise OptionError(f"This {task.name} UDF takes the columns {wanted}, but was given {count}.")


class Runner:
    """Serves one job on a worker: loads its model, has each Spark batch processed, and keeps the counters.

    `Rows` sets aside the rows that need no model, and puts the results in order. `ChunkProcessor` has the task
    encode and decode the others, a chunk at a time. `BatchExecutor` cuts each chunk into batches for the model.
    """

    def __init__(self, job: Job, placement: Placement, partition: Sequence[int] = ()) -> None:
        """`partition` tells these rows from all others, in the same way each time that they are run."""
        self.job = job
        self.task = job.task()
        self.task.threads = placement.threads
        self.counters = Counters()
        self._setup = job.setup(self.task, placement)
        self._row_seeds = None if self.task.seed is None else np.random.PCG64([self.task.seed % 2**64, *partition])

    def run(self, *columns: Column) -> pa.Array:
        """One result for each row, in order."""
        check_columns(self.task, len(columns))
        rows = Rows(self.task, columns, self.job.options.on_error)
        seeds = self._row_seeds.random_raw(len(columns[0])).view(np.int64) if self._row_seeds else None
        if self.job.backend is None:
            ChunkProcessor(self.task, rows, None, self.counters).process_all()
        elif rows.wanted:
            on_gpu = self.job.backend_on_gpu if self._setup.placement.gpu is not None else None
            self._run_model(registry.BACKENDS[on_gpu or self.job.backend], rows, len(columns), seeds)
        self._count(rows, len(columns[0]))
        return rows.results()

    def run_text_tower(self, texts: Column) -> pa.Array:
        """As `run`, for the strings of a task that `also_embeds_text`."""
        self._text_runner.counters = self.counters
        return self._text_runner.run(texts)

    @cached_property
    def _text_runner(self) -> "Runner":
        return Runner(self.job.for_text(), self._setup.placement)

    def _run_model(self, backend: Backend, rows: Rows, width: int, seeds: Array | None) -> None:
        executor = self._executor(backend, self._setup, width)
        check_columns(self.task, width)  # An engine tells its inputs only once it is loaded.
        saved_before = executor.model.prefix_tokens_saved
        ChunkProcessor(self.task, rows, executor, self.counters, seeds).process_all()
        self.counters.prefix_tokens_saved += executor.model.prefix_tokens_saved - saved_before
        # Asking takes a tenth of a single row's time, so it is done only when the answer may have changed.
        if len(rows.wanted) > 1 or not self.counters.peak_gpu_bytes:
            self.counters.peak_gpu_bytes = executor.model.peak_gpu_memory()

    def _executor(self, backend: Backend, setup: Setup, width: int) -> BatchExecutor:
        weights = tuple(entry.key for entry in self.job.files.values())
        identity = (weights, setup.model.variant, backend.name, setup.precision, setup.placement, repr(setup.built_for))
        if overflows[identity].are_the_rule:
            unload(identity, setup.placement.gpu)
            return self._executor(*backend.float32_fallback(setup), width)
        model = get_or_load(identity, setup.placement.gpu, partial(self._load, backend, setup))
        model.use_threads(setup.placement.threads)
        self.counters.backends.add(model.backend)
        self.counters.devices.add(setup.placement.device)
        self.task.fit_to(model.max_length, model.tensor_inputs)
        fallback = None
        if model.precision in _NARROW_PRECISIONS:
            fallback = partial(self._executor, *registry.BACKENDS[model.backend].float32_fallback(setup), width)
        return BatchExecutor(
            model,
            request_of(self.task),
            per_token=self.task.spec.per_token,
            max_rows=self.job.options.batch_size,
            known_good=lambda: self.task.encode(self.task.known_good(width)).batch,
            float32_fallback=fallback,
            overflows=overflows[identity],
            counters=self.counters,
        )

    def _load(self, backend: Backend, setup: Setup) -> LoadedModel[Any]:
        began = time.perf_counter()
        stand_ins = [str(self.job.backend), Transformers.name] if self.job.options.backend in ("auto", "torch") else []
        model = registry.load(backend, setup, stand_ins)
        # Once glibc has freed a block of this size it keeps smaller ones, rather than fault them in for each batch.
        np.empty(31 << 20, np.uint8)
        self.counters.model_loads += 1
        self.counters.load_seconds += time.perf_counter() - began
        log.info("Loaded %s: %s, %s, %s", self.job.source, model.backend, model.precision, setup.placement.device)
        return model

    def _count(self, rows: Rows, total: int) -> None:
        nulls, failures, cuts = rows.counts()
        self.counters.rows += total
        self.counters.nulls += nulls
        self.counters.failures += failures
        self.counters.cuts += cuts
        if failures:
            first_cause = next(iter(rows.errors.values()))
            self._warn("failures", f"Some rows failed and have no result. The first: {first_cause}")
        if self.counters.unknown_tokens:
            self._warn("unknown", "Some characters are unknown to the model, and their meaning is lost")
        if cuts:
            self._warn("cuts", "Some rows were cut: at the model's window or output limit, or by its vocabulary")

    def _warn(self, subject: str, message: str) -> None:
        name = f"{self.task.name} with {self.job.source}"
        warn_once((subject, str(self.job.info())), f"{name}: {message.rstrip('.')}. metrics(udf) counts them.")
