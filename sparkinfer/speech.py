"""What the transcription task and its backends hand each other, and what both need to know about sound."""

from typing import NamedTuple

import numpy as np

from sparkinfer.sequences import Array

_FRAME_SECONDS, _FRAMES_A_SYLLABLE = 0.025, 4
_BAND_EDGES = (100, 500, 900, 1400, 2000, 2700, 3500, 8000)
_LEAST_SWELL = 10 ** (4.5 / 10)
"""Steady noise stays within 3.5 dB of its median in every band. Speech under as much noise rises by more than 6."""
_INAUDIBLE = 1e-9
"""The power of the last bit of a 16-bit sample."""


class Utterance(NamedTuple):
    """A stretch of a recording that fits the model's window."""

    samples: Array
    language: str | None = None
    """The model's code for it. None has the model detect it."""


class Segment(NamedTuple):
    text: str
    start: float
    end: float


class Transcript(NamedTuple):
    """Of an utterance, with times in seconds from its start."""

    segments: list[Segment]
    language: str | None = None
    resume_at: float | None = None
    """Where the model left off, if it did not claim to have reached the end."""
    overran: bool = False
    """Whether the model was stopped before it ended its text."""


def may_have_speech(samples: Array, rate: int) -> bool:
    """False for silence, and for a steady noise, hum or tone, of which models make up words."""
    size = int(rate * _FRAME_SECONDS)
    count = len(samples) // size
    if count < 2 * _FRAMES_A_SYLLABLE:
        # Too short to tell what is steady. Below one syllable, it is also too short for a word.
        return count >= _FRAMES_A_SYLLABLE and bool(samples.var() > _INAUDIBLE)
    frames = samples[: count * size].reshape(count, size)
    frames = (frames - frames.mean(axis=1, keepdims=True)) * np.hanning(size).astype(np.float32)
    power = np.abs(np.fft.rfft(frames) / size) ** 2
    edges = [int(edge * _FRAME_SECONDS) for edge in _BAND_EDGES]
    bands = np.add.reduceat(power[:, : edges[-1]], edges[:-1], axis=1)
    # A strong tone leaks into the other bands, unevenly.
    bands = moving_average(bands, _FRAMES_A_SYLLABLE) + _INAUDIBLE + 1e-3 * np.median(power.sum(axis=1))
    return bool((bands.max(axis=0) > _LEAST_SWELL * np.median(bands, axis=0)).any())


def moving_average(values: Array, count: int) -> Array:
    """Along the first axis, which becomes shorter by `count` - 1."""
    averages: Array = np.lib.stride_tricks.sliding_window_view(values, count, axis=0).mean(axis=-1)
    return averages


def sample_sound(rate: int) -> Array:
    """A second of a rising whistle, which any model can be given."""
    return (0.3 * np.sin(6000 * np.linspace(0, 1, rate) ** 2)).astype(np.float32)
