"""From columns of text to a column of results."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from sparkinfer.backends import registry
from sparkinfer.backends.base import Backend, LoadedModel, Placement, Setup
from sparkinfer.errors import OptionError, RowError
from sparkinfer.logs import log, warn_once
from sparkinfer.models.outputs import Output
from sparkinfer.runner.batching import chunks
from sparkinfer.runner.counters import Counters
from sparkinfer.runner.executor import BatchExecutor
from sparkinfer.runner.job import Job, request_of
from sparkinfer.runner.loaded import get_or_load
from sparkinfer.runner.rows import Rows
from sparkinfer.sequences import Array, Sequences
from sparkinfer.tasks.base import Encoded, Refusal, Task

_CHUNK_CHARACTERS = 1 << 18
_NARROW_PRECISIONS = ("float16", "bfloat16", "int8")

_Wait = Callable[[], tuple[Array, dict[int, str]]]


def check_columns(task: Task[Any], count: int) -> None:
    if count not in map(len, task.signatures):
        wanted = " or ".join(f"({', '.join(names)})" for names in task.signatures)
        raise OptionError(f"This {task.name} UDF takes the columns {wanted}, but was given {count}.")


class Runner:
    def __init__(self, job: Job, placement: Placement) -> None:
        self.job = job
        self.task = job.task()
        self.counters = Counters()
        self._setup = job.setup(self.task, placement)

    def run(self, *columns: Sequence[str | bytes | None]) -> pa.Array:
        """One result for each row, in order."""
        check_columns(self.task, len(columns))
        rows = Rows(self.task, columns, self.job.options.on_error)
        if rows.wanted:
            executor = None
            if self.job.backend:
                executor = self._executor(registry.BACKENDS[self.job.backend], self._setup, len(columns))
            # A GPU works on one chunk while the next is tokenized and the last is decoded.
            finish: Callable[[], None] | None = None
            for chunk in chunks(rows.sizes(), _CHUNK_CHARACTERS):
                following = self._start(rows, rows.wanted[chunk], executor)
                if finish:
                    finish()
                finish = following
            if finish:
                finish()
            # Asking takes a tenth of a single row's time, so it is done when it may have changed.
            if executor and (len(rows.wanted) > 1 or not self.counters.peak_gpu_bytes):
                self.counters.peak_gpu_bytes = executor.model.peak_gpu_memory()
        self._count(rows, len(columns[0]))
        return rows.results()

    def _executor(self, backend: Backend, setup: Setup, width: int) -> BatchExecutor:
        weights = tuple(entry.key for entry in self.job.files.values())
        identity = (weights, backend.name, setup.precision, setup.placement, repr(setup.built_for))
        model = get_or_load(identity, setup.placement.gpu, partial(self._load, backend, setup))
        model.use_threads(setup.placement.threads)
        self.counters.backends.add(model.backend)
        self.counters.devices.add(setup.placement.device)
        self.task.window = min(self.task.window, model.max_length or self.task.window)
        fallback = None
        if model.precision in _NARROW_PRECISIONS:
            fallback = partial(self._executor, *registry.BACKENDS[model.backend].float32_fallback(setup), width)
        return BatchExecutor(
            model,
            request_of(self.task),
            per_token=self.task.spec.per_token,
            max_rows=self.job.options.batch_size,
            known_good=lambda: self.task.encode(self.task.known_good(width)).sequences,
            float32_fallback=fallback,
            counters=self.counters,
        )

    def _load(self, backend: Backend, setup: Setup) -> LoadedModel[Any]:
        began = time.perf_counter()
        model = registry.load(backend, setup, required=self.job.options.backend != "auto")
        # Once glibc has freed a block of this size it keeps smaller ones, rather than fault them in for each batch.
        np.empty(31 << 20, np.uint8)
        self.counters.model_loads += 1
        self.counters.load_seconds += time.perf_counter() - began
        log.info("Loaded %s: %s, %s, %s", self.job.source, model.backend, model.precision, setup.placement.device)
        return model

    def _start(self, rows: Rows, chosen: list[int], executor: BatchExecutor | None) -> Callable[[], None]:
        """Tokenizes the chosen rows and begins their batches. The function returned stores their results."""
        if not chosen:
            return lambda: None
        try:
            encoded = self.task.encode(rows.columns(chosen))
            self._refuse_foreign_tokens(encoded)
        except Refusal as refusal:
            for row, cause in refusal.causes.items():
                rows.fail(chosen[row], cause)
            return self._start(rows, [x for row, x in enumerate(chosen) if row not in refusal.causes], executor)
        except Exception as error:
            return partial(self._bisect, rows, chosen, executor, error)
        return partial(self._finish, rows, chosen, executor, encoded, self._compute(encoded, executor))

    def _compute(self, encoded: Encoded[Any], executor: BatchExecutor | None) -> _Wait:
        """Begins the batches. The function returned gives the outputs, and the cause for each row that failed."""
        if executor is None:
            return lambda: (np.empty(0), {})
        self._count_tokens(encoded.sequences)
        shares_outputs = self.task.output is Output.GENERATED_TOKENS and not self.task.samples
        distinct, copies = _distinct(encoded.sequences) if shares_outputs else (encoded.sequences, None)
        wait = executor.start(distinct, partial(self.task.margins, encoded))

        def collect() -> tuple[Array, dict[int, str]]:
            outputs, failures = wait()
            if copies is not None:
                outputs = outputs[copies]
                failures = {i: failures[copy] for i, copy in enumerate(copies.tolist()) if copy in failures}
            return outputs, {int(encoded.owners[sequence]): cause for sequence, cause in failures.items()}

        return collect

    def _finish(
        self, rows: Rows, chosen: list[int], executor: BatchExecutor | None, encoded: Encoded[Any], wait: _Wait
    ) -> None:
        failures: dict[int, str] = {}
        while True:
            outputs, failed = wait()
            failures |= failed
            try:
                following = self.task.follow_up(encoded, outputs)
                if following is None:
                    results = self.task.decode(encoded, outputs)
                    break
                self._refuse_foreign_tokens(following)
            except OptionError:
                raise
            except Exception as error:
                self._bisect(rows, chosen, executor, error)
                return
            encoded, wait = following, self._compute(following, executor)
        rows.store(chosen, results, encoded.cut)
        self.counters.fallback_sentences += encoded.fallbacks
        for row, cause in failures.items():
            rows.fail(chosen[row], cause)

    def _bisect(self, rows: Rows, chosen: list[int], executor: BatchExecutor | None, error: Exception) -> None:
        """Finds the rows on which the task itself fails."""
        if len(chosen) > 1:
            middle = len(chosen) // 2
            for half in (chosen[:middle], chosen[middle:]):
                self._start(rows, half, executor)()
            return
        # This raises if the fault is not the row's.
        encoded = self.task.encode(self.task.known_good(len(rows.columns(chosen))))
        outputs = executor.start(encoded.sequences)()[0] if executor else np.empty(0)
        if self.task.follow_up(encoded, outputs) is None:
            self.task.decode(encoded, outputs)
        # Other libraries quote the text in their messages.
        cause = str(error) if isinstance(error, RowError) else f"The text raised {type(error).__name__}."
        rows.fail(chosen[0], cause)

    def _refuse_foreign_tokens(self, encoded: Encoded[Any]) -> None:
        """On a GPU, an id beyond the embedding table would break the process's CUDA context for good."""
        sequences, size = encoded.sequences, self.task.spec.config.get("vocab_size")
        if size and sequences.ids.max(initial=0) >= size:
            owners = encoded.owners.repeat(sequences.lengths)[sequences.ids >= size]
            cause = "The text has a token that was added to the tokenizer, but not to the model."
            raise Refusal(dict.fromkeys(owners.tolist(), cause))

    def _count_tokens(self, sequences: Sequences) -> None:
        self.counters.tokens += len(sequences.ids)
        if self.task.unknown_id is None:
            return
        if unknown := int(np.count_nonzero(sequences.ids == self.task.unknown_id)):
            self.counters.unknown_tokens += unknown
            self._warn("unknown", "Some characters are unknown to the model, and their meaning is lost")

    def _count(self, rows: Rows, total: int) -> None:
        nulls, failures, cuts = rows.counts()
        self.counters.rows += total
        self.counters.nulls += nulls
        self.counters.failures += failures
        self.counters.cuts += cuts
        if failures:
            self._warn(
                "failures", f"Some rows failed and have no result. The first: {next(iter(rows.errors.values()))}"
            )
        if cuts:
            self._warn("cuts", "Some rows were cut: at the model's window or output limit, or by its vocabulary")

    def _warn(self, subject: str, message: str) -> None:
        name = f"{self.task.name} with {self.job.source}"
        warn_once((subject, str(self.job.info())), f"{name}: {message.rstrip('.')}. metrics(udf) counts them.")


def _distinct(sequences: Sequences) -> tuple[Sequences, Array]:
    """Rows that differ often share sentences, and generating one costs far more than finding it."""
    numbers: dict[tuple[int, ...], int] = {}
    copies = [numbers.setdefault(tuple(ids), len(numbers)) for ids in sequences.tolist()]
    return Sequences.of(list(numbers)), np.array(copies, np.int64)
