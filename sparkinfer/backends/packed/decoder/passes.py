"""Lays the scheduler's work out as passes of the network, in shapes that recur."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparkinfer.backends.packed.cuda_graphs import CudaGraphs
from sparkinfer.backends.packed.decoder.cache import KeyValueCache
from sparkinfer.backends.packed.decoder.network import DecoderNetwork, Pass
from sparkinfer.backends.packed.decoder.operations import Lookup
from sparkinfer.backends.packed.decoder.vocabulary import RESCORED
from sparkinfer.sequences import Array, Sequences


class Unread(NamedTuple):
    """Tokens and their slots, of which those from `start` on have yet to be computed."""

    ids: Array
    slots: Array
    start: int


class Sources(NamedTuple):
    """What a step's beams attend to: for each input, its beams' count, and its source's slots and length."""

    beams: Array
    slots: Array
    lengths: Array

    @classmethod
    def of(cls, owners: Array, slots: Array, lengths: Array) -> "Sources":
        """`owners`, which is ascending, has for each of a step's tokens its row in the other two."""
        rows, counts = np.unique(owners, return_counts=True)
        return cls(counts, slots[rows, : lengths[rows].max()], lengths[rows])


class Wanted(NamedTuple):
    """Which logits a step is to give."""

    after: Array | None = None
    """The tokens after which to give them. None is all."""
    banned: Array | None = None
    """For each of those and each word, whether the word is ruled out before the best are chosen."""
    exact: int = RESCORED
    """How many of the best must be exact."""


_ALL = Wanted()


class Passes:
    def __init__(self, network: DecoderNetwork, cache: KeyValueCache, tokens_a_pass: int, most_beams: int) -> None:
        self._network, self._cache, self._tokens_a_pass = network, cache, tokens_a_pass
        self._graphs = CudaGraphs(network.device) if network.device.type == "cuda" else None
        self._logits = torch.empty(most_beams, network.vocabulary.size, device=network.device)

    def read_inputs(self, inputs: list[Unread]) -> None:
        (self.encode if self._network.has_encoder else self.read_prompts)(inputs)

    def encode(self, sources: list[Unread]) -> None:
        totals = np.cumsum([len(source.ids) for source in sources])
        for number in np.unique(passes := (totals - 1) // self._tokens_a_pass):
            chosen = sorted((sources[i] for i in np.flatnonzero(passes == number)), key=lambda source: -len(source.ids))
            ids, slots, _ = zip(*chosen, strict=True)
            batch = Sequences(np.concatenate(ids), np.array(list(map(len, ids))))
            self._network.encode(batch, np.concatenate(slots), self._cache)

    def read_prompts(self, prompts: list[Unread]) -> None:
        """In order, since a prompt may begin with the slots of one before it."""
        for pieces in _cut(prompts, self._tokens_a_pass):
            ids, places, slots = (
                np.concatenate([column[piece.start :] for piece, column in zip(pieces, columns, strict=True)])
                for columns in zip(*((p.ids, np.arange(len(p.ids)), p.slots) for p in pieces), strict=True)
            )
            tokens = _filled_up(self._network.token_rows(ids, places, slots))
            lookups = [Lookup(*map(self._network.upload, arrays)) for arrays in _prompt_lookups(pieces)]
            self._network.read_prompts(Pass(self._network.upload(tokens), lookups), self._cache)

    def step(self, ids: Array, lengths: Array, slots: Array, sources: Sources | None, wanted: Wanted = _ALL) -> Tensor:
        """The logits after each token. Its row of `slots` ends with its own, and may hold others' of this step."""
        rows = np.arange(len(ids))
        tokens = self._network.token_rows(ids, lengths - 1, slots[rows, lengths - 1])
        lookups = [rows[:, None], slots, lengths[:, None]]
        if sources:
            members = np.minimum(np.arange(sources.beams.max()), sources.beams[:, None] - 1)
            queries = (sources.beams.cumsum() - sources.beams)[:, None] + members
            lookups += [queries, sources.slots, np.broadcast_to(sources.lengths[:, None], queries.shape)]
        hidden = None
        if self._graphs:
            # A lookup's groups and members may be repeated at will, and its slots past the visible ones are not read.
            arrays = [_filled_up(tokens, _power_of_two(len(ids))), *map(_in_powers_of_two, lookups)]
            hidden = self._graphs.run(tuple(array.shape for array in arrays), arrays, self._step)
        if hidden is None:
            arrays = [np.ascontiguousarray(array, np.int32) for array in (_filled_up(tokens), *lookups)]
            hidden = self._step(*map(self._network.upload, arrays))
        count = len(ids if wanted.after is None else wanted.after)
        if wanted.after is not None and count < len(ids):
            hidden = hidden[self._network.upload(_filled_up(wanted.after[None])[0])]
        logits = self._logits[:count]
        banned = None if wanted.banned is None else self._network.upload(wanted.banned)
        self._network.vocabulary(hidden, logits, banned, wanted.exact)
        return logits

    def _step(self, tokens: Tensor, *lookups: Tensor) -> Tensor:
        source_lookup = Lookup(*lookups[3:]) if lookups[3:] else None
        return self._network.step(Pass(tokens, [Lookup(*lookups[:3])], source_lookup), self._cache)


def _cut(prompts: list[Unread], limit: int) -> Iterator[list[Unread]]:
    """Passes of `limit` tokens. A prompt that does not fit goes on in the next."""
    pieces, room = [], limit
    for ids, slots, start in prompts:
        while start < len(ids):
            stop = min(len(ids), start + room)
            pieces.append(Unread(ids[:stop], slots[:stop], start))
            start, room = stop, room - (stop - start)
            if not room:
                yield pieces
                pieces, room = [], limit
    if pieces:
        yield pieces


def _prompt_lookups(pieces: list[Unread]) -> Iterator[tuple[Array, Array, Array]]:
    """A lookup is padded to its longest piece, so each takes pieces of like lengths."""
    counts = np.array([len(piece.ids) - piece.start for piece in pieces])
    firsts = counts.cumsum() - counts
    alike = defaultdict(list)
    for number, piece in enumerate(pieces):
        alike[int(counts[number]).bit_length(), len(piece.ids).bit_length()].append(number)
    for chosen in alike.values():
        members = np.minimum(np.arange(counts[chosen].max()), counts[chosen, None] - 1)
        slots = np.zeros((len(chosen), max(len(pieces[number].ids) for number in chosen)), np.int32)
        for row, number in zip(slots, chosen, strict=True):
            row[: len(pieces[number].slots)] = pieces[number].slots
        starts = np.array([pieces[number].start for number in chosen])
        yield firsts[chosen, None] + members, slots, starts[:, None] + members + 1


def _filled_up(tokens: Array, count: int | None = None) -> Array:
    """oneDNN compiles a kernel for each count of tokens, and a CUDA graph has one count. Spare ones write to slot 0."""
    spare = -tokens.shape[1] % 8 if count is None else count - tokens.shape[1]
    return np.pad(tokens, [(0, 0), (0, spare)])


def _in_powers_of_two(array: Array) -> Array:
    return np.pad(array, [(0, _power_of_two(size) - size) for size in array.shape], "edge")


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
