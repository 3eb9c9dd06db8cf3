"""An encoder with its head, from packed tokens to its output."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparkinfer.backends.packed.architectures import describe
from sparkinfer.backends.packed.blueprint import Dense, Reads
from sparkinfer.backends.packed.layers.attention_kernels import Layout
from sparkinfer.backends.packed.layers.norms import load_norm
from sparkinfer.backends.packed.layers.packed_context import PackedContext, choose_kernels
from sparkinfer.backends.packed.layers.segments import choose_reduce
from sparkinfer.backends.packed.layers.stack import Stack
from sparkinfer.backends.packed.layers.weights import Weights
from sparkinfer.backends.pooling import Pooler
from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import Model
from sparkinfer.sequences import Array, Sequences, ranges


class _TokenRows(NamedTuple):
    """What the network needs to know of each token. It travels to a GPU as the rows of one array."""

    ids: Tensor
    position_ids: Tensor
    types: Tensor
    places: Tensor
    remaining: Tensor
    """The tokens from this one to the end of its sequence."""
    unpooled: Tensor
    """The tokens at the start of its sequence that are not pooled."""


class Network:
    def __init__(self, model: Model, weights: Weights) -> None:
        self._blueprint = blueprint = describe(model.spec)
        self._stack = Stack(blueprint.stack, weights, blueprint.reads)
        self._source_stack = Stack(blueprint.source_stack, weights) if blueprint.source_stack else None
        self.kernels = choose_kernels(filter(None, (self._stack, self._source_stack)), weights)
        self._head = [
            weights.head(step.name, step.activation) if isinstance(step, Dense) else load_norm(step, weights)
            for step in blueprint.head
        ]
        self._pooler = Pooler(model).to(weights.device) if model.spec.output is Output.VECTOR else None
        if blueprint.reads is Reads.MEAN or (self._pooler and blueprint.reads is Reads.EVERY):
            self._reduce = choose_reduce(weights.device)

    def without_ignored_endings(self, batch: Sequences) -> Sequences:
        """In a causal model, the tokens after the one that the head reads change nothing."""
        ignored = self._blueprint.ignored_ending
        if ignored is None:
            return batch
        lengths = np.maximum.reduceat(batch.positions() * (batch.ids != ignored), batch.starts) + 1
        return replace(batch, ids=batch.ids[ranges(batch.starts, lengths)], lengths=lengths, types=None)

    def token_rows(self, batch: Sequences, unpooled: int) -> Array:
        rows = np.empty((len(_TokenRows._fields), len(batch.ids)), np.int32)
        ids, position_ids, types, places, remaining, skipped = rows
        ids[:], position_ids[:] = batch.ids, self._stack.embeddings.position_ids(batch)
        types[:] = 0 if batch.types is None else batch.types
        places[:], skipped[:] = batch.positions(), unpooled
        remaining[:] = batch.lengths.repeat(batch.lengths) - places
        return rows

    def __call__(self, token_rows: Tensor, layout: Layout) -> Tensor:
        tokens, reads = _TokenRows(*token_rows), self._blueprint.reads
        ids, source = tokens.ids, None
        if self._source_stack and self._blueprint.start_id is not None:
            embedded = self._source_stack.embeddings(ids, tokens.position_ids)
            source = self._source_stack(embedded, PackedContext(tokens.places, layout, self.kernels))
            ids = torch.where(tokens.places == 0, self._blueprint.start_id, ids.roll(1))
        read = None
        if reads in (Reads.FIRST, Reads.LAST):
            read = layout.bounds[:-1] if reads is Reads.FIRST else layout.bounds[1:] - 1
        embedded = self._stack.embeddings(ids, tokens.position_ids, tokens.types)
        x = self._stack(embedded, PackedContext(tokens.places, layout, self.kernels, source), read)
        if reads is Reads.MEAN:
            x = (self._reduce(x.float(), "sum", layout.bounds) / layout.bounds.diff()[:, None]).to(x.dtype)
        for step in self._head:
            x = step(x)
        return x if self._pooler is None else self._pool(self._pooler, x, tokens, layout)

    def _pool(self, pooler: Pooler, x: Tensor, tokens: _TokenRows, layout: Layout) -> Tensor:
        if self._blueprint.reads is not Reads.EVERY:
            vectors: Tensor = pooler.finish(x.float())
            return vectors

        def reduce(values: Tensor, how: str) -> Tensor:
            return self._reduce(values, how, layout.bounds)

        return pooler.pool(x, tokens.places, tokens.remaining, tokens.unpooled[:, None], reduce)
