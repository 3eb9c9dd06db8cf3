"""Cuts a recording at its pauses, so that the parts can be transcribed side by side."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

import numpy as np

from sparkinfer.sequences import Array
from sparkinfer.speech import may_have_speech, moving_average

_FRAMES_A_SECOND = 100
_SHORT_PAUSE, _LONG_PAUSE = 10, 40
"""In frames: between words, and between sentences."""
_DECIBELS_FOR_LATENESS = 6
"""How much less quiet the latest place may be than the earliest, since fuller windows are fewer."""


def cut_at_pauses(blocks: Iterable[Array], rate: int, window_seconds: float) -> Iterator[Array]:
    """All the samples, in parts that fit the window. It holds little more than one window at a time."""
    window = int(window_seconds * rate)
    least_rest = window // 6  # A last part of a word or two would lack context.
    held, count = [], 0
    for block in blocks:
        held.append(block)
        count += len(block)
        while count >= window + least_rest:
            samples = np.concatenate(held)
            cut = quietest_place(samples[: window + least_rest], rate, window // 2, window)
            yield samples[:cut]
            held, count = [samples[cut:]], count - cut
    if count > window:
        samples = np.concatenate(held)
        yield from np.split(samples, [quietest_place(samples, rate, window // 2, count - least_rest)])
    elif count:
        yield np.concatenate(held)


def silent_lead(samples: Array, rate: int) -> float:
    """The seconds before anything that may be speech, in whole tenths."""
    step = rate // 10
    ends = range(step, len(samples), step)
    return bisect_left(ends, True, key=lambda end: may_have_speech(samples[:end], rate)) / 10


def quietest_place(samples: Array, rate: int, earliest: int, latest: int) -> int:
    """The index of the sample at which to cut."""
    size = rate // _FRAMES_A_SECOND
    power = samples[: len(samples) // size * size].reshape(-1, size).var(axis=1)
    floor = power.mean() * 1e-4 + 1e-12  # Or any gap of exact zeros would beat a true pause.

    def decibels(frames: int) -> Array:
        around = moving_average(np.pad(power, (frames // 2, frames // 2 - 1), "edge"), frames)
        level: Array = 10 * np.log10(around[earliest // size : latest // size + 1] + floor)
        return level

    loudness = (decibels(_SHORT_PAUSE) + decibels(_LONG_PAUSE)) / 2
    return (earliest // size + int((loudness - np.linspace(0, _DECIBELS_FOR_LATENESS, len(loudness))).argmin())) * size
