"""From samples to the inputs of a model that classifies sound."""

from pathlib import Path

import numpy as np

from sparkinfer.sequences import Array
from sparkinfer.tensors import Arrays

_WINDOW_SECONDS = 30
"""For a model that takes any length. Its attention grows with the square of that."""
_FRAME_SECONDS, _FRAME_STEP_SECONDS = 0.025, 0.01
"""Those of AST's spectrogram."""


class SoundProcessor:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        from sparkinfer.models.loading import load_preprocessor

        self._extractor = extractor = load_preprocessor(folder, "audio", trust_remote_code)
        self.rate: int = extractor.sampling_rate
        seconds = getattr(extractor, "chunk_length", None) or _WINDOW_SECONDS
        if frames := getattr(extractor, "max_length", None):
            seconds = frames * _FRAME_STEP_SECONDS + _FRAME_SECONDS - _FRAME_STEP_SECONDS
        self.window = round(seconds * self.rate)
        """The most samples that the model reads at once."""

    def __call__(self, samples: Array) -> Arrays:
        """The inputs for one window, without a batch axis."""
        inputs = self._extractor(samples, sampling_rate=self.rate, return_tensors="pt")
        return {name: values[0].numpy() for name, values in inputs.items()}


def sample_sound(rate: int) -> Array:
    """A second of a rising tone, in noise."""
    seconds = np.linspace(0, 1, rate)
    sound: Array = 0.3 * np.sin(3000 * seconds**2) + np.random.default_rng(0).normal(0, 0.03, rate)
    return sound.astype(np.float32)
