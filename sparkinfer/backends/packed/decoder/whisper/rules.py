"""What Whisper may write next: its prompt, then text and, if they are wanted, timestamps in pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkinfer.backends.packed.decoder.network import DecoderNetwork
from sparkinfer.backends.packed.decoder.rules import Texts
from sparkinfer.models.speech_spec import WhisperSpec
from sparkinfer.sequences import Array

_LOOP_TOKENS, _LOOP_REPEATS = 48, 4
"""A text that ends in this many tokens of one phrase, said this many times, is stopped."""
_STEPS_BETWEEN_LOOP_CHECKS = 8


@dataclass
class Hearing:
    """One utterance's language, if it was given, and what the rules note on the way."""

    language_id: int | None
    no_speech_probability: float = 0.0
    log_probability: float = 0.0
    """Of all its tokens after the prompt."""
    looped: bool = False


class WhisperRules:
    """For a greedy search from the start token. Each input brings a `Hearing` as its "hearing".

    The prompt is written like any text, so one pass of the encoder serves to detect the language too.
    """

    def __init__(self, spec: WhisperSpec, timestamps: bool, network: DecoderNetwork) -> None:
        self._spec, self._timestamps = spec, timestamps
        self._operations, self._upload = network.operations, network.upload
        self._after_language = [spec.task_id] * (spec.task_id is not None) + [spec.no_timestamps_id] * (not timestamps)
        self.prompt_length = bool(spec.language_ids) + len(self._after_language)
        """Without the start token."""
        self._languages, self._suppressed, self._suppressed_at_first = (
            self._upload(np.array([token for token in tokens if token < network.vocabulary.size], np.int64))
            for tokens in (spec.language_ids.values(), spec.suppressed, spec.suppressed_at_first)
        )

    def __call__(self, logits: Tensor, texts: Texts, rows: Sequence[Mapping[str, Any]]) -> None:
        hearings: list[Hearing] = [row["hearing"] for row in rows]
        places = texts.lengths - 1 - self.prompt_length
        """Of the next token, among those after the prompt."""
        detected = self._begin(logits, hearings, np.flatnonzero(texts.lengths == 1))
        logits.index_fill_(1, self._suppressed, -torch.inf)
        for row in np.flatnonzero(places == 0).tolist():
            logits[row].index_fill_(0, self._suppressed_at_first, -torch.inf)
        if self._timestamps:
            self._pair_timestamps(logits, texts, places)
        best = (self._operations.top_k(logits, 1)[0] - self._operations.log_sum_exp(logits)).flatten().tolist()

        for row, (hearing, place) in enumerate(zip(hearings, places.tolist(), strict=True)):
            if row in detected:
                _force(logits[row], hearing.language_id or detected[row])
            elif place < 0:
                _force(logits[row], self._after_language[place])
            elif place % _STEPS_BETWEEN_LOOP_CHECKS == 0 and self._loops(texts.ids[row, : texts.lengths[row]]):
                hearing.looped = True
                _force(logits[row], self._spec.end_id)
            else:
                hearing.log_probability += best[row]

    def _begin(self, logits: Tensor, hearings: list[Hearing], rows: Array) -> dict[int, int]:
        """Notes how likely it is that these rows have no speech, and gives the likeliest language of each."""
        if not len(rows):
            return {}
        first = logits[self._upload(rows)]
        chances = first.softmax(1)[:, self._spec.no_timestamps_id - 1].tolist()
        for row, chance in zip(rows, chances, strict=True):
            hearings[row].no_speech_probability, hearings[row].log_probability = chance, 0.0
        if not self._spec.language_ids:
            return {}
        return dict(zip(rows.tolist(), self._languages[first[:, self._languages].argmax(1)].tolist(), strict=True))

    def _pair_timestamps(self, logits: Tensor, texts: Texts, places: Array) -> None:
        """As transformers' `WhisperTimeStampLogitsProcessor`. Times are counted from the first timestamp's id."""
        spec, first = self._spec, self._spec.first_timestamp_id
        times = np.arange(logits.shape[1] - first)
        before_last, last = (texts.endings(2) >= first).T
        closes, opens = last & ~before_last & (places > 1), last & (before_last | (places == 1))
        written = np.arange(texts.ids.shape[1]) < texts.lengths[:, None]
        latest = np.where(written, texts.ids - first, -1).max(axis=1)
        earliest = np.where(opens, len(times), latest + ~closes)
        banned = times < earliest[:, None]
        if spec.latest_first_timestamp is not None:
            banned[places == 0] |= times > spec.latest_first_timestamp
        logits[:, first:].masked_fill_(self._upload(banned), -torch.inf)
        logits[:, spec.no_timestamps_id] = -torch.inf
        logits[:, : spec.end_id].index_fill_(0, self._upload(np.flatnonzero(closes)), -torch.inf)
        is_time = logits[:, first:].logsumexp(1) > logits[:, :first].amax(1)
        logits[:, :first].masked_fill_((is_time | self._upload(places == 0))[:, None], -torch.inf)

    def _loops(self, ids: Array) -> bool:
        text = ids[ids < self._spec.end_id]
        if len(text) < _LOOP_TOKENS:
            return False
        periods = range(1, len(text) // _LOOP_REPEATS + 1)
        runs = {period: max(_LOOP_TOKENS, _LOOP_REPEATS * period) for period in periods}
        return any(np.array_equal(text[-run:-period], text[period - run :]) for period, run in runs.items())


def _force(logits: Tensor, token: int) -> None:
    logits.fill_(-torch.inf)[token : token + 1].fill_(0)
