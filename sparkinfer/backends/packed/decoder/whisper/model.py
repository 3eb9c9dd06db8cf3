"""Whisper as the runner knows it: from utterances to transcripts."""

from dataclasses import replace
from typing import Any

import numpy as np

from sparkinfer.backends.base import OVERFLOWED, Request, Setup
from sparkinfer.backends.packed.decoder.model import PackedDecoder
from sparkinfer.backends.packed.decoder.scheduler import Budget, Scheduler
from sparkinfer.backends.packed.decoder.search import Constraints
from sparkinfer.backends.packed.decoder.settings import Settings
from sparkinfer.backends.packed.decoder.whisper.network import WhisperNetwork
from sparkinfer.backends.packed.decoder.whisper.rules import Hearing, WhisperRules
from sparkinfer.errors import RowError
from sparkinfer.models.speech_spec import SpeechSpec
from sparkinfer.sequences import Array
from sparkinfer.speech import Segment, Transcript, Utterance

_CPU_UTTERANCES = 16
"""Each holds the keys of a whole window, and reading those, not the weights, is then most of a step."""
_NO_SPEECH_ABOVE, _DOUBTFUL_BELOW = 0.6, -1.0
"""OpenAI's thresholds, for the probability of no speech and for the mean log-probability of the text."""
_FEW_TOKENS = 6
"""Of what is no speech, Whisper is also quite sure that it says "you" or "Thank you."."""
_LEAST_PROGRESS_SECONDS = 1.0


class PackedWhisper(PackedDecoder):
    network_type = WhisperNetwork
    _network: WhisperNetwork

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._speech = SpeechSpec.read(setup.model.folder)
        assert self._speech.whisper is not None
        self._whisper = self._speech.whisper
        self._codes = {token: code for code, token in self._whisper.language_ids.items()}
        most_tokens = setup.model.spec.config["max_target_positions"] - 1
        self._settings = Settings(most_tokens, self._whisper.start_id, (self._whisper.end_id,))

    def _generate(self, batch: Any, request: Request) -> Array:
        utterances: list[Utterance] = batch.values
        rules = WhisperRules(self._whisper, request.settings["timestamps"], self._network)
        hearings = [Hearing(self._whisper.language_ids.get(one.language or "")) for one in utterances]
        sources = self._network.listen_to([one.samples for one in utterances])
        sources = replace(sources, per_row={"hearing": np.fromiter(hearings, object)})
        try:
            outputs = Scheduler(self._network, sources, self._settings, self._budget(), Constraints(own=rules)).run()
        finally:
            self._network.listen_to([])
        if self.precision == "float32" and None in outputs:
            raise RowError("The model gave NaN or infinity.")
        transcripts = (
            OVERFLOWED if ids is None else self._transcript(ids, rules.prompt_length, utterance, hearing)
            for ids, utterance, hearing in zip(outputs, utterances, hearings, strict=True)
        )
        return np.fromiter(transcripts, object)

    def _budget(self) -> Budget:
        budget = super()._budget()
        return budget if self.on_gpu or self._network.keeps_only_states else budget._replace(beams=_CPU_UTTERANCES)

    def _transcript(self, ids: list[int], prompt_length: int, utterance: Utterance, hearing: Hearing) -> Transcript:
        language, ids = self._codes.get(ids[0], utterance.language), ids[prompt_length:]
        doubtful = hearing.looped or len(ids) <= _FEW_TOKENS or hearing.log_probability / len(ids) < _DOUBTFUL_BELOW
        if doubtful and hearing.no_speech_probability > _NO_SPEECH_ABOVE:
            return Transcript([])
        overran = hearing.looped or ids[-1] != self._whisper.end_id
        segments, open_since = self._segments(ids, len(utterance.samples) / self._speech.rate)
        if overran or open_since < _LEAST_PROGRESS_SECONDS:
            return Transcript(segments, language, overran=overran)
        # As in transformers, a segment that was begun and not ended is heard again, from its start.
        return Transcript([one for one in segments if one.start < open_since], language, resume_at=open_since)

    def _segments(self, ids: list[int], seconds: float) -> tuple[list[Segment], float]:
        """Also the end of the last whole segment, if another was begun after it, or else 0."""
        whisper, step = self._whisper, self._speech.window_seconds / self._network.frames
        segments: list[Segment] = []
        words: list[int] = []
        start, is_open = 0.0, False
        for token in ids:
            if token < whisper.end_id:
                words.append(token)
            elif token >= whisper.first_timestamp_id:
                time, is_open = (token - whisper.first_timestamp_id) * step, not words
                if words:
                    segments.append(Segment(self._model.tokenizer.decode([words])[0], start, time))
                words, start = [], time
        open_since = segments[-1].end if segments and is_open else 0.0
        if words:
            segments.append(Segment(self._model.tokenizer.decode([words])[0], start, max(start, seconds)))
        return segments, open_since
