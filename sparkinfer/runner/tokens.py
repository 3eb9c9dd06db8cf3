"""What the runner does only for batches of token ids."""

from dataclasses import replace
from typing import Any

import numpy as np

from sparkinfer.runner.counters import Counters
from sparkinfer.runner.executor import BatchExecutor, Wait
from sparkinfer.sequences import Array, Sequences
from sparkinfer.tasks.base import Refusal
from sparkinfer.tasks.text_output import TextOutputTask


def refuse_foreign_ids(sequences: Sequences, owners: Array, vocabulary_size: int | None) -> None:
    """On a GPU, an id beyond the embedding table would break the process's CUDA context for good."""
    if vocabulary_size and sequences.ids.max(initial=0) >= vocabulary_size:
        rows = owners.repeat(sequences.lengths)[sequences.ids >= vocabulary_size]
        cause = "The text has a token that was added to the tokenizer, but not to the model."
        raise Refusal(dict.fromkeys(rows.tolist(), cause))


def count_tokens(sequences: Sequences, unknown_id: int | None, counters: Counters) -> None:
    counters.tokens += len(sequences.ids)
    if unknown_id is not None:
        counters.unknown_tokens += int(np.count_nonzero(sequences.ids == unknown_id))


def start_generating(
    executor: BatchExecutor, task: TextOutputTask[Any], sequences: Sequences, seeds: Array | None, counters: Counters
) -> Wait:
    if seeds is not None:
        sequences = replace(sequences, per_row={**sequences.per_row, "seed": seeds})
    wait = executor.start(sequences) if task.samples or sequences.per_row else _start_distinct(executor, sequences)

    def collect() -> tuple[Array, dict[int, str]]:
        outputs, failures = wait()
        counters.output_tokens += int(task.output_tokens(np.delete(outputs, list(failures), axis=0)).sum())
        return outputs, failures

    return collect


def _start_distinct(executor: BatchExecutor, sequences: Sequences) -> Wait:
    """Computes equal sequences once. Rows that differ often share sentences, and generating one is slow."""
    numbers: dict[tuple[int, ...], int] = {}
    distinct_of = [numbers.setdefault(tuple(ids), len(numbers)) for ids in sequences.tolist()]
    wait = executor.start(Sequences.of(list(numbers)))

    def collect() -> tuple[Array, dict[int, str]]:
        outputs, failures = wait()
        repeated = {index: failures[number] for index, number in enumerate(distinct_of) if number in failures}
        return outputs[distinct_of], repeated

    return collect
