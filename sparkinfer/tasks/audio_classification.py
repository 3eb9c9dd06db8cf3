"""Labels for recordings. A long one is read in windows, a few at a time, so that memory does not grow with it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkinfer.audio import stream_audio, wav_file
from sparkinfer.errors import OptionError, RowError
from sparkinfer.models.prepared import Model
from sparkinfer.models.sound_processor import sample_sound
from sparkinfer.options import Options
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Columns, Encoded, Task, top_two_gap
from sparkinfer.tasks.classification import Classification, Function
from sparkinfer.tensors import Arrays, Tensors

_WINDOWS_A_ROUND = 16
_LEAST_SECONDS = 0.025
"""One frame, for wav2vec2 and for a spectrogram alike."""


class _Window(NamedTuple):
    row: int
    inputs: Arrays
    weight: int
    """The samples that no earlier window had."""


@dataclass
class _Progress:
    unread: Iterator[_Window]
    weights: Array
    """Those of this round's windows."""
    scores: Array
    """For each row, the weighted sum of its windows' scores so far."""
    total_weights: Array


class AudioClassification(Task[_Progress]):
    name, output = Classification.name, Classification.output
    reads = "binary"
    signatures = (("audio",),)

    def __init__(
        self, model: Model, options: Options, top_k: int | None = None, function_to_apply: Function | None = None
    ) -> None:
        super().__init__(model, options)
        if options.max_length:
            raise OptionError("max_length counts tokens, and this model reads audio. Leave it out.")
        self._labelling = Classification(model, options, top_k, function_to_apply)
        self.result_type = self._labelling.result_type

    def known_good(self, width: int) -> Columns:
        return [[wav_file(sample_sound(16_000))]]

    def encode(self, columns: Columns) -> Encoded[_Progress]:
        count = len(columns[0])
        cut, failures = np.zeros(count, bool), dict[int, str]()

        def windows() -> Iterator[_Window]:
            for row, content in enumerate(columns[0]):
                try:
                    for number, (samples, weight) in enumerate(self._windows(content)):
                        if number and self.long_text != "window":
                            self._refuse_if_strict()
                            cut[row] = True
                            break
                        yield _Window(row, self.model.sound_processor(samples), weight)
                except RowError as error:
                    failures[row] = str(error)

        progress = _Progress(windows(), np.empty(0), np.zeros((count, len(self.spec.labels))), np.zeros(count))
        return self._next_round(progress, cut, failures)

    def follow_up(self, encoded: Encoded[_Progress], outputs: Array) -> Encoded[_Progress] | None:
        progress = encoded.state
        if not len(encoded.batch):
            return None
        np.add.at(progress.scores, encoded.owners, self._labelling.scores(outputs) * progress.weights[:, None])
        np.add.at(progress.total_weights, encoded.owners, progress.weights)
        return self._next_round(progress, encoded.cut, encoded.failures)

    def decode(self, encoded: Encoded[_Progress], outputs: Array) -> pa.Array:
        scores = encoded.state.scores / np.maximum(encoded.state.total_weights, 1)[:, None]
        return self._labelling.ranked(scores.astype(np.float32))

    def margins(self, encoded: Encoded[_Progress], outputs: Array) -> Array:
        return top_two_gap(outputs)

    def _next_round(self, progress: _Progress, cut: Array, failures: dict[int, str]) -> Encoded[_Progress]:
        windows = list(islice(progress.unread, _WINDOWS_A_ROUND))
        progress.weights = np.array([window.weight for window in windows], np.float64)
        owners = np.array([window.row for window in windows], np.int64)
        return Encoded(Tensors.of_rows([window.inputs for window in windows]), owners, cut, progress, failures=failures)

    def _windows(self, content: bytes) -> Iterator[tuple[Array, int]]:
        """With their weights. The last reaches back into the one before, so that it is as long."""
        rate, size = self.model.sound_processor.rate, self.model.sound_processor.window
        blocks, fresh = [np.empty(0, np.float32)], 0
        for block in stream_audio(content, rate):
            blocks.append(block)
            fresh += len(block)
            while fresh > size:
                samples = np.concatenate(blocks)
                start = len(samples) - fresh
                yield samples[start : start + size], size
                blocks, fresh = [samples[start:]], fresh - size
        samples = np.concatenate(blocks)[-size:]
        if len(samples) < _LEAST_SECONDS * rate:
            raise RowError(f"The recording is shorter than {_LEAST_SECONDS} seconds, the least that a model reads.")
        yield samples, fresh

    def _refuse_if_strict(self) -> None:
        if self.long_text == "error":
            seconds = self.model.sound_processor.window / self.model.sound_processor.rate
            raise RowError(
                f"The recording is longer than the model's window of {seconds:.3g} seconds. "
                "Pass long_text='window' or 'truncate' to process it."
            )
