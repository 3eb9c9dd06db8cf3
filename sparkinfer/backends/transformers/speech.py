"""Transcribes utterances one by one with transformers' pipeline: CTC models, and any that we have no decoder for."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sparkinfer.backends.base import OVERFLOWED, Request, Setup
from sparkinfer.backends.transformers.pipeline import TransformersPipeline
from sparkinfer.models.loading import quiet
from sparkinfer.models.speech_spec import SpeechSpec, WhisperSpec
from sparkinfer.sequences import Array, Items
from sparkinfer.speech import Segment, Transcript, Utterance


class TransformersSpeech(TransformersPipeline):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._speech = SpeechSpec.read(setup.model.folder)
        if self._speech.whisper:  # The spec has read these, and transformers 4.50 refuses them beside a language.
            model = self._pipeline.model
            for settings in (model.config, model.generation_config, getattr(self._pipeline, "generation_config", None)):
                if settings and getattr(settings, "forced_decoder_ids", None):
                    settings.forced_decoder_ids = None

    def start(self, batch: Items, request: Request) -> Callable[[], Array]:
        transcripts = [self._transcribe(utterance, request.settings["timestamps"]) for utterance in batch.values]
        return lambda: np.fromiter(transcripts, object)

    def _transcribe(self, utterance: Utterance, timestamps: bool) -> object:
        (samples, language), whisper = utterance, self._speech.whisper
        parameters: dict[str, Any] = {}
        if not self._speech.is_ctc:
            parameters["generate_kwargs"] = {"num_beams": 1}
        if whisper and whisper.language_ids:
            language = language or self._detect_language(samples, whisper)
            parameters["generate_kwargs"]["language"] = language
        if timestamps and (whisper or self._speech.is_ctc):
            parameters["return_timestamps"] = True if whisper else "word"
        [output] = self.run_pipeline([samples], parameters)
        if output is OVERFLOWED:
            return output
        seconds = len(samples) / self._speech.rate
        segments = []
        for chunk in output.get("chunks") or [{"text": output["text"], "timestamp": (0, seconds)}]:
            start, end = chunk["timestamp"]
            segments.append(Segment(chunk["text"], float(start or 0), float(seconds if end is None else end)))
        return Transcript(segments, language)

    @torch.inference_mode()
    def _detect_language(self, samples: Array, whisper: WhisperSpec) -> str:
        features = self._pipeline.feature_extractor(samples, sampling_rate=self._speech.rate, return_tensors="pt")
        with quiet():
            token = int(self._pipeline.model.detect_language(features.input_features.to(self.device, self.dtype)))
        return next(code for code, known in whisper.language_ids.items() if known == token)
