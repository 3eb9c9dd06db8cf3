"""The settings that raise, lower, ban or force a next token, in the order in which `generate` applies them."""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparkinfer.backends.packed.decoder.settings import Settings
from sparkinfer.sequences import Array


class Texts(NamedTuple):
    """The tokens of each beam, padded on the right."""

    ids: Array
    lengths: Array

    def endings(self, count: int) -> Array:
        """The last tokens of each. A text that is too short is filled up with -1."""
        places = self.lengths[:, None] + np.arange(-count, 0)
        return np.where(places >= 0, np.take_along_axis(self.ids, places.clip(min=0), axis=1), -1)


class Rules:
    def __init__(self, settings: Settings, upload: Callable[[Array], Tensor]) -> None:
        self._settings, self._upload = settings, upload
        words = [word for word in settings.bad_words_ids if not (len(word) == 1 and word[0] in settings.eos_token_id)]
        self._bad_words = [np.array(list(same)) for _, same in groupby(sorted(words, key=len), len)]
        self.has_penalties = settings.repetition_penalty != 1 or settings.encoder_repetition_penalty != 1
        self.reads_inputs = settings.encoder_repetition_penalty != 1 or settings.encoder_no_repeat_ngram_size > 0

    def apply(self, scores: Tensor, texts: Texts, written: Array, inputs: Texts | None) -> Array:
        """Changes `scores` in place, and tells which rows had a token forced. That token's score is 0.

        `texts` begin with the decoder's prompt, and `written` counts the tokens after it. `inputs` are what the
        model was given; they are needed only if `reads_inputs`.
        """
        settings = self._settings
        if inputs and settings.encoder_repetition_penalty != 1:
            self._penalize(scores, inputs, 1 / settings.encoder_repetition_penalty)
        if settings.repetition_penalty != 1:
            self._penalize(scores, texts, settings.repetition_penalty)
        if settings.no_repeat_ngram_size:
            self._ban(scores, *_repeats(texts, texts, settings.no_repeat_ngram_size))
        if inputs and settings.encoder_no_repeat_ngram_size:
            self._ban(scores, *_repeats(texts, inputs, settings.encoder_no_repeat_ngram_size))
        for words in self._bad_words:
            begun = (texts.endings(words.shape[1] - 1)[:, None] == words[:, :-1]).all(axis=2)
            rows, which = np.nonzero(begun & (texts.lengths >= words.shape[1])[:, None])
            self._ban(scores, rows, words[which, -1])
        too_short = texts.lengths < settings.min_length
        if settings.min_new_tokens is not None:
            too_short = written < settings.min_new_tokens
        self._ban_in(scores, too_short, settings.eos_token_id)

        forced = np.full(len(written), -1)
        if settings.forced_bos_token_id is not None:
            forced[texts.lengths == 1] = settings.forced_bos_token_id
        if settings.forced_eos_token_id:
            forced[written == settings.max_new_tokens - 1] = min(settings.forced_eos_token_id)
        if len(rows := np.flatnonzero(forced >= 0)):
            scores.index_fill_(0, self._upload(rows), -torch.inf)
            scores[self._upload(rows), self._upload(forced[rows])] = scores.new_zeros(())

        self._ban_in(scores, np.ones(len(written), bool), settings.suppress_tokens)
        begins_with_forced = (texts.lengths - written == 1) & (settings.forced_bos_token_id is not None)
        self._ban_in(scores, written == begins_with_forced, settings.begin_suppress_tokens)
        return forced >= 0

    def _penalize(self, scores: Tensor, texts: Texts, penalty: float) -> None:
        padding = np.arange(texts.ids.shape[1]) >= texts.lengths[:, None]
        ids = self._upload(np.where(padding, texts.ids[:, :1], texts.ids).astype(np.int64))
        own = scores.gather(1, ids)
        scores.scatter_(1, ids, torch.where(own < 0, own * penalty, own / penalty))

    def _ban_in(self, scores: Tensor, chosen: Array, tokens: tuple[int, ...]) -> None:
        rows = np.flatnonzero(chosen)
        self._ban(scores, rows.repeat(len(tokens)), np.tile(np.array(tokens, np.int64), len(rows)))

    def _ban(self, scores: Tensor, rows: Array, tokens: Array) -> None:
        known = (tokens >= 0) & (tokens < scores.shape[1])
        if known.any():
            scores.view(-1).index_fill_(0, self._upload((rows * scores.shape[1] + tokens)[known]), -torch.inf)


def _repeats(texts: Texts, earlier: Texts, size: int) -> tuple[Array, Array]:
    """The rows, and the next tokens, with which a text would end in a run of `size` tokens that `earlier` has."""
    starts = max(earlier.ids.shape[1] - size + 1, 0)
    matches = np.arange(starts) + size <= earlier.lengths[:, None]
    for place, tokens in enumerate(texts.endings(size - 1).T):
        matches &= earlier.ids[:, place : place + starts] == tokens[:, None]
    rows, found = np.nonzero(matches)
    return rows, earlier.ids[rows, found + size - 1]
