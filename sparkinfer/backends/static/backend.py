"""Runs a table of token vectors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparkinfer.backends.base import Backend, BatchLimits, LoadedModel, Order, Request, Setup
from sparkinfer.models.cache import Entry
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import WEIGHTS_FILE
from sparkinfer.sequences import Array, Sequences

_TOKENS_AT_ONCE = 1024
"""A static model may have no window, and a whole book's vectors need not be in memory together."""


class Static(Backend):
    name = "static"
    outputs = frozenset({Output.STATIC_VECTOR})

    def prepare(self, order: Order) -> dict[str, Entry]:
        return {}

    def load(self, setup: Setup) -> LoadedModel[Any]:
        return StaticEmbedder(setup)


class StaticEmbedder(LoadedModel[Sequences]):
    """Always float32 on the CPU: there is no product to make faster."""

    backend = Static.name
    precision = "float32"
    pads = False

    def __init__(self, setup: Setup) -> None:
        spec, file = setup.model.spec, setup.model.folder / WEIGHTS_FILE
        assert spec.pooling is not None
        rows, width = spec.config["vocab_size"], spec.config["hidden_size"]
        # The table is the file's only tensor, and so its end. Mapped, a node's workers share one copy.
        start = file.stat().st_size - rows * width * 4
        self._table = np.asarray(np.memmap(file, np.float32, "r", start, (rows, width)))
        self._skipped_id = spec.tokenizer.unknown_id if spec.config["skips_unknown"] else None
        self._normalizes = bool(spec.pooling.steps)

    def limits(self, request: Request) -> BatchLimits:
        return BatchLimits(None)

    def start(self, batch: Sequences, request: Request) -> Callable[[], Array]:
        ids, lengths = batch.ids, batch.lengths
        if self._skipped_id is not None:
            kept = ids != self._skipped_id
            ids, lengths = ids[kept], np.bincount(np.arange(len(batch)).repeat(lengths)[kept], minlength=len(batch))
        vectors = np.zeros((len(batch), self._table.shape[1]), np.float32)
        for vector, end, length in zip(vectors, lengths.cumsum().tolist(), lengths.tolist(), strict=True):
            for first in range(end - length, end, _TOKENS_AT_ONCE):
                vector += self._table.take(ids[first : min(first + _TOKENS_AT_ONCE, end)], axis=0).sum(axis=0)
        vectors /= np.maximum(lengths, 1)[:, None]
        if self._normalizes:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return lambda: vectors
