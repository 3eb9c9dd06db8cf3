"""Continuous batching: a waiting queue, and a running set that is refilled as its inputs end."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkinfer.backends.key_value_budget import KeyValueBudget
from sparkinfer.backends.packed.decoder.network import DecoderNetwork
from sparkinfer.backends.packed.decoder.passes import Passes, Sources, Unread
from sparkinfer.backends.packed.decoder.prefixes import Prefixes, sharing_order
from sparkinfer.backends.packed.decoder.search import Beams, Constraints, Search, follow_parents
from sparkinfer.backends.packed.decoder.settings import Settings
from sparkinfer.errors import RowError
from sparkinfer.sequences import Array, Sequences, ranges

_FIRST_GUESS = 32
"""The tokens that an output is expected to have, until a longer one is seen."""
_UNCONSTRAINED = Constraints()


class Budget(NamedTuple):
    memory: KeyValueBudget
    beams: int
    """The most that take a step together."""
    tokens_a_pass: int
    """Of sources or prompts."""


@dataclass(frozen=True)
class _Running:
    number: int
    input_slots: Array


class Scheduler:
    """Generates for one batch of inputs. The cache lives as long as it does."""

    def __init__(
        self,
        network: DecoderNetwork,
        inputs: Sequences,
        settings: Settings,
        budget: Budget,
        constraints: Constraints = _UNCONSTRAINED,
    ) -> None:
        self._network, self._settings = network, settings
        self._inputs, self._per_row = np.split(inputs.ids, inputs.starts[1:]), inputs.per_row
        beams, longest = settings.num_beams, int(inputs.lengths.max())
        seats = min(max(budget.beams // beams, 1), len(inputs))
        for_one = longest + beams * settings.max_new_tokens
        usual, most = (size // network.slot_bytes for size in budget.memory)
        self._cache = network.new_cache(min(longest + seats * for_one, max(usual, for_one), most))
        self._passes = Passes(network, self._cache, budget.tokens_a_pass, seats * beams)
        longest_prompt = 1 if network.has_encoder else longest
        self._search = Search(settings, constraints, seats, longest_prompt, longest, network.operations, network.upload)

        self._waiting = deque(range(len(inputs)) if network.has_encoder else sharing_order(self._inputs))
        self._running: dict[int, _Running] = {}
        """By seat, in the order of their arrival."""
        self._free_seats = list(range(seats))
        self._prefixes = Prefixes(self._cache)
        self._shared_tokens = np.zeros(len(inputs), np.int64)
        self._expected_tokens = max(_FIRST_GUESS, settings.min_new_tokens or settings.min_length)

        self._beam_slots = np.zeros((seats, beams, longest_prompt + settings.max_new_tokens), np.int32)
        """For each beam, the slots of its tokens, which are mostly its ancestors'."""
        self._written_slots = np.zeros_like(self._beam_slots)
        """Those that each seat has taken at each step, whichever beams still use them."""
        self._cached = np.zeros(seats, np.int64)
        """How many of each seat's tokens have their keys in the cache. The next step computes all the others."""
        self._source_slots = np.zeros((seats, longest), np.int32)
        self._source_lengths = np.zeros(seats, np.int64)
        if longest + beams > self._cache.capacity:
            raise self._too_large(longest)

    @property
    def prefix_tokens_saved(self) -> int:
        return int(self._shared_tokens.sum())

    def run(self) -> list[list[int] | None]:
        outputs: list[list[int] | None] = [None] * len(self._inputs)
        while self._waiting or self._running:
            # A few at a time, since a pass over one short input would leave the processor waiting for weights.
            if len(self._free_seats) * 8 >= len(self._running):
                self._admit()
            for seat, tokens in self._step().items():
                outputs[self._leave(seat)] = tokens
                self._expected_tokens = max(self._expected_tokens, len(tokens or ()))
        return outputs

    def _admit(self) -> None:
        """Takes inputs while the cache has room for them and for what all are expected to write."""
        beams, expected = self._settings.num_beams, min(self._expected_tokens, self._settings.max_new_tokens)
        promised = beams * int(np.maximum(expected - self._search.written[list(self._running)], 1).sum())
        unread = []
        while self._waiting and self._free_seats:
            ids = self._inputs[self._waiting[0]]
            promised += beams * expected
            if self._running and len(ids) - self._prefixes.shared_tokens(ids) + promised > self._cache.free:
                break
            unread.append(self._seat(self._waiting.popleft()))
        if unread:
            self._passes.read_inputs(unread)

    def _seat(self, number: int) -> Unread:
        seat, ids = self._free_seats.pop(), self._inputs[number]
        self._beam_slots[seat] = self._written_slots[seat] = self._source_slots[seat] = 0
        if self._network.has_encoder:
            unread, prompt = (
                Unread(ids, self._cache.take(len(ids)), 0),
                np.array([self._settings.decoder_start_token_id]),
            )
            self._source_slots[seat, : len(ids)], self._source_lengths[seat] = unread.slots, len(ids)
            self._cached[seat] = 0
        else:
            unread, prompt = self._prefixes.place(ids), ids
            self._beam_slots[seat, 0, : len(unread.slots)] = unread.slots
            self._cached[seat], self._shared_tokens[number] = len(unread.slots), unread.start
        self._search.begin(seat, prompt, ids, {name: values[number] for name, values in self._per_row.items()})
        self._running[seat] = _Running(number, unread.slots)
        return unread

    def _step(self) -> dict[int, list[int] | None]:
        beams = self._beams_that_fit()
        lengths, counts = self._search.lengths[beams.seats], self._new_tokens(beams)
        owners = Beams(beams.seats.repeat(counts), beams.numbers.repeat(counts))
        places = ranges(lengths - counts, counts)
        self._beam_slots[*owners, places] = self._written_slots[*owners, places] = self._cache.take(len(places))
        self._cached[beams.seats] = lengths
        sources = None
        if self._network.has_encoder:
            sources = Sources.of(owners.seats, self._source_slots, self._source_lengths)
        seen = self._beam_slots[*owners, : lengths.max()]
        wanted = self._search.wanted(beams, self._network.vocabulary.size)._replace(after=counts.cumsum() - 1)
        logits = self._passes.step(self._search.tokens_at(owners, places), places + 1, seen, sources, wanted)
        advance = self._search.advance(beams, logits)
        follow_parents(self._beam_slots, advance.seats, advance.parents, lengths.max())
        return advance.ended

    def _new_tokens(self, beams: Beams) -> Array:
        """Each beam's part in the next step: its last token, and those before it that it had no choice in."""
        counts: Array = self._search.lengths[beams.seats] - self._cached[beams.seats]
        return counts

    def _beams_that_fit(self) -> Beams:
        """When outputs grow past what the cache holds, the latest arrivals go back to the queue and start again."""
        while self._new_tokens(beams := self._search.beams()).sum() > self._cache.free:
            seat = next(reversed(self._running))
            self._expected_tokens = max(self._expected_tokens, 2 * int(self._search.written[beams.seats].max()))
            if self._prefixes.forget():
                continue
            if len(self._running) > 1:
                self._search.abandon(seat)
                self._waiting.appendleft(self._leave(seat))
            else:
                raise self._too_large(len(self._inputs[self._running[seat].number]))
        return beams

    def _leave(self, seat: int) -> int:
        """Frees the seat and its slots, and tells which input had it."""
        running, written = self._running.pop(seat), self._written_slots[seat]
        self._cache.release(np.concatenate([running.input_slots, written[written > 0]]))
        self._free_seats.append(seat)
        return running.number

    def _too_large(self, tokens: int) -> RowError:
        return too_large(tokens, self._cache.capacity * self._network.slot_bytes)


def too_large(tokens: int, cache_bytes: int) -> RowError:
    return RowError(
        f"An input of {tokens} tokens and its output need more than this task's {cache_bytes / 1e6:,.0f} MB for keys "
        "and values. Lower max_length, max_new_tokens or num_beams, or give each task more cores, and so more memory."
    )
