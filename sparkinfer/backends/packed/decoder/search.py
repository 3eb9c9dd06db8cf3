"""Beam search, as `generate` does it. Greedy search and plain sampling are its case of one beam.

Each input that is being worked on has a seat. The device ranks each beam's next tokens, and the rest is done here
for all the seats at once.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparkinfer.backends.packed.decoder import sampling
from sparkinfer.backends.packed.decoder.operations import Operations
from sparkinfer.backends.packed.decoder.passes import Wanted
from sparkinfer.backends.packed.decoder.rules import Rules, Texts
from sparkinfer.backends.packed.decoder.settings import Settings
from sparkinfer.backends.packed.decoder.vocabulary import RESCORED
from sparkinfer.backends.seeded_noise import step_keys
from sparkinfer.models.grammar import Answer, Grammar, banned_tokens
from sparkinfer.models.stop_strings import StopStrings
from sparkinfer.sequences import Array


class Constraints(NamedTuple):
    """The rules that read the text, and not only its tokens."""

    grammar: Grammar | None = None
    """Only for one beam."""
    stop: StopStrings | None = None
    own: Callable[[Tensor, Texts, list[Mapping[str, Any]]], None] | None = None
    """A model's own, which change the logits in place, given each beam's text and what came with its input."""


class Beams(NamedTuple):
    """The beams that take a step, in the order of their seats."""

    seats: Array
    numbers: Array


class Advance(NamedTuple):
    seats: Array
    parents: Array
    """For each of those seats and each of its beams, the beam that it continues."""
    ended: dict[int, list[int] | None]
    """The output of each seat whose search is over. None if no token had a finite score."""


class Search:
    def __init__(
        self,
        settings: Settings,
        constraints: Constraints,
        seats: int,
        longest_prompt: int,
        longest_input: int,
        operations: Operations,
        upload: Callable[[Array], Tensor],
    ) -> None:
        self._settings, self._operations, self._upload = settings, operations, upload
        self._rules = Rules(settings, upload)
        self._grammar, self._stop, self._own_rules = constraints
        self._rows: dict[int, Mapping[str, Any]] = {}
        """By seat, what came with its input."""
        self._answers: dict[int, Answer] = {}
        self._tokens = np.zeros((seats, settings.num_beams, longest_prompt + settings.max_new_tokens), np.int32)
        self._inputs = Texts(np.zeros((seats, longest_input), np.int32), np.zeros(seats, np.int64))
        self.lengths = np.zeros(seats, np.int64)
        """The tokens of each seat's beams, with the prompt."""
        self.written = np.zeros(seats, np.int64)
        # Both are best first, and minus infinity where there is no beam.
        self._running_scores = np.full((seats, settings.num_beams), -np.inf, np.float32)
        self._finished_scores = self._running_scores.copy()
        self._best: dict[int, list[int]] = {}

    def begin(self, seat: int, prompt: Array, inputs: Array, row: Mapping[str, Any]) -> None:
        """`prompt` is what the decoder starts from. For a causal model, that is also its `inputs`.

        `row` has the input's own values of the batch's `per_row`.
        """
        self._tokens[seat, 0, : len(prompt)] = prompt
        self._inputs.ids[seat, : len(inputs)], self._inputs.lengths[seat] = inputs, len(inputs)
        self.lengths[seat], self.written[seat] = len(prompt), 0
        self._running_scores[seat, 0], self._finished_scores[seat] = 0, -np.inf
        self._rows[seat] = row
        if self._grammar:
            self._answers[seat] = self._grammar.begin(row.get("beginning", ()))
            self._write_forced(seat, self._settings.max_new_tokens - 1)

    def abandon(self, seat: int) -> None:
        self._running_scores[seat] = -np.inf
        self._best.pop(seat, None)

    def beams(self) -> Beams:
        return Beams(*np.nonzero(self._running_scores > -np.inf))

    def tokens_at(self, beams: Beams, places: Array) -> Array:
        tokens: Array = self._tokens[beams.seats, beams.numbers, places]
        return tokens

    def wanted(self, beams: Beams, vocabulary_size: int) -> Wanted:
        """What `advance` needs of these beams' logits."""
        banned, exact = None, RESCORED
        if self._grammar:
            banned = banned_tokens([self._answers[seat] for seat in beams.seats.tolist()], vocabulary_size)
        if self._seeds(beams) is not None:  # A narrow logit's rounding would let the batch decide some draws.
            exact += sampling.shortlist_size(self._settings, vocabulary_size)
        return Wanted(banned=banned, exact=exact)

    def advance(self, beams: Beams, logits: Tensor) -> Advance:
        """Extends the beams by a token, and by those that a grammar then forces. It overwrites `logits`."""
        settings = self._settings
        seats, scores, parents, tokens = self._best_continuations(beams, logits)
        self.written[seats] += 1
        ends = np.isin(tokens, settings.eos_token_id) | (self.written[seats] == settings.max_new_tokens)[:, None]
        if self._stop:
            ends |= self._stop.reached(self._continued(seats, parents, tokens)).reshape(ends.shape)
        # Only the best `num_beams` may finish. The others are there to take their places.
        self._finish(seats, np.where(ends, scores, -np.inf)[:, : settings.num_beams], parents, tokens)

        scores = np.where(ends, -np.inf, scores)
        kept = np.argsort(-scores, axis=1, kind="stable")[:, : settings.num_beams]
        scores, parents, tokens = (_taken(x, kept) for x in (scores, parents, tokens))
        follow_parents(self._tokens, seats, parents, self.lengths[seats].max())
        self._tokens[seats, :, self.lengths[seats]] = tokens
        self.lengths[seats] += 1
        self._running_scores[seats] = scores
        if self._grammar:
            self._follow_grammar(seats[scores[:, 0] > -np.inf])

        over = seats[self._is_over(seats)]
        self._running_scores[over] = -np.inf
        return Advance(seats, parents, {seat: self._best.pop(seat, None) for seat in over.tolist()})

    def _seeds(self, beams: Beams) -> Array | None:
        seats = beams.seats.tolist()
        return np.array([self._rows[seat]["seed"] for seat in seats]) if "seed" in self._rows[seats[0]] else None

    def _continued(self, seats: Array, parents: Array, tokens: Array) -> list[list[int]]:
        """What each continuation has written, with its new token, which `written` already counts."""
        firsts, lasts = self.lengths[seats] - self.written[seats] + 1, self.lengths[seats]
        return [
            [*self._tokens[seat, parent, first:last].tolist(), token]
            for seat, first, last, *own in zip(seats, firsts, lasts, parents, tokens.tolist(), strict=True)
            for parent, token in zip(*own, strict=True)
        ]

    def _follow_grammar(self, seats: Array) -> None:
        limit = self._settings.max_new_tokens
        for seat in seats.tolist():
            self._answers[seat].write(int(self._tokens[seat, 0, self.lengths[seat] - 1]))
            self._write_forced(seat, limit - int(self.written[seat]))
            length, written = self.lengths[seat], self.written[seat]
            if self._answers[seat].is_over or written == limit:
                self._best[seat] = self._tokens[seat, 0, length - written : length].tolist()
                self._running_scores[seat] = -np.inf

    def _write_forced(self, seat: int, most: int) -> None:
        forced, length = self._answers[seat].write_forced(most), self.lengths[seat]
        self._tokens[seat, 0, length : length + len(forced)] = forced
        self.lengths[seat] += len(forced)
        self.written[seat] += len(forced)

    def _best_continuations(self, beams: Beams, logits: Tensor) -> tuple[Array, Array, Array, Array]:
        """The seats; and for each, best first, the continuations' total scores, their beams and their tokens."""
        scores, noise, tokens = self._next_tokens(beams, logits)
        seats, rows = np.unique(beams.seats, return_inverse=True)

        def by_seat(values: Array, missing: float) -> Array:
            spread = np.full((len(seats), self._settings.num_beams, values.shape[1]), missing, values.dtype)
            spread[rows, beams.numbers] = values
            return spread.reshape(len(seats), -1)

        totals = scores + self._running_scores[beams][:, None]
        totals[np.isnan(totals)] = -np.inf
        drawn = np.argsort(-by_seat(totals + noise, -np.inf), axis=1, kind="stable")[:, : self._settings.candidates]
        totals = by_seat(totals, -np.inf)
        # Samples too are ranked by their scores, as from transformers 5 on.
        order = _taken(drawn, np.argsort(-_taken(totals, drawn), axis=1, kind="stable"))
        return seats, _taken(totals, order), order // tokens.shape[1], _taken(by_seat(tokens, 0), order)

    def _next_tokens(self, beams: Beams, logits: Tensor) -> tuple[Array, Array, Array]:
        """Each beam's candidates: their scores, the noise with which they were drawn, and their ids."""
        settings, operations = self._settings, self._operations
        count = min(settings.candidates, logits.shape[1])
        # Beams are scored by log-probabilities. To subtract the sum from the candidates alone spares a pass.
        log_sums = operations.log_sum_exp(logits) if settings.num_beams > 1 else None
        if log_sums is not None and self._rules.has_penalties:
            logits -= log_sums
            log_sums = None
        lengths = self.lengths[beams.seats]
        texts = Texts(self._tokens[beams.seats, beams.numbers, : lengths.max()], lengths)
        inputs = Texts(*(x[beams.seats] for x in self._inputs)) if self._rules.reads_inputs else None
        if self._own_rules:
            self._own_rules(logits, texts, [self._rows[seat] for seat in beams.seats.tolist()])
        forced = self._rules.apply(logits, texts, self.written[beams.seats], inputs)
        if settings.renormalize_logits and settings.num_beams > 1:
            log_sums = operations.log_sum_exp(logits)
        elif log_sums is not None and forced.any():
            log_sums.masked_fill_(self._upload(forced[:, None]), 0)

        wanted = sampling.shortlist_size(settings, logits.shape[1]) if settings.do_sample else count
        scores, ids = operations.top_k(logits, wanted)
        if log_sums is not None:
            scores -= log_sums
        noise = torch.zeros_like(scores)
        if settings.do_sample:
            scores = sampling.filtered(scores, settings)
            seeds, written = self._seeds(beams), self.written[beams.seats]
            keys = None if seeds is None else self._upload(step_keys(seeds, written, beams.numbers))
            noise, places = sampling.draw(scores, ids, count, keys)
            scores, ids = scores.gather(1, places), ids.gather(1, places)
        # One copy, and so one wait for a GPU. A float32 holds any id exactly.
        on_host = torch.stack([scores, noise, ids.float()]).cpu().numpy()
        return on_host[0], on_host[1], on_host[2].astype(np.int32)

    def _finish(self, seats: Array, scores: Array, parents: Array, tokens: Array) -> None:
        """Of the finished texts, only the best is kept. The others count by their scores."""
        scores = self._per_token(scores, self.written[seats, None])
        for row in np.flatnonzero(scores.max(axis=1) > self._finished_scores[seats, 0]).tolist():
            seat, best = int(seats[row]), scores[row].argmax()
            earlier = slice(self.lengths[seat] - self.written[seat] + 1, self.lengths[seat])
            self._best[seat] = [*self._tokens[seat, parents[row, best], earlier].tolist(), int(tokens[row, best])]
        merged = np.concatenate([self._finished_scores[seats], scores], axis=1)
        self._finished_scores[seats] = -np.sort(-merged, axis=1)[:, : self._settings.num_beams]

    def _is_over(self, seats: Array) -> Array:
        settings, worst_finished = self._settings, self._finished_scores[seats, -1]
        length = self.written[seats]
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length = np.full_like(length, settings.max_new_tokens)
        over: Array = self._per_token(self._running_scores[seats, 0], length) <= worst_finished
        return over | (worst_finished > -np.inf) if settings.early_stopping is True else over

    def _per_token(self, scores: Array, lengths: Array) -> Array:
        if self._settings.num_beams == 1:
            return scores
        divided: Array = scores / (lengths ** float(self._settings.length_penalty)).astype(np.float32)
        return divided


def follow_parents(by_beam: Array, seats: Array, parents: Array, length: int) -> None:
    """In an array of (seats, beams, places), gives each beam the entries of the beam that it continues."""
    if by_beam.shape[1] > 1:
        by_beam[seats, :, :length] = by_beam[seats[:, None], parents, :length]


def _taken(rows: Array, places: Array) -> Array:
    return np.take_along_axis(rows, places, axis=1)
