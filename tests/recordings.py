"""Sound files, made on the spot."""

import io
from pathlib import Path

import av
import numpy as np

from sparkinfer.audio import read_audio


def tone(seconds, rate=16_000, pitch=440):
    return (np.sin(np.arange(int(seconds * rate)) * (2 * np.pi * pitch / rate)) / 2).astype(np.float32)


def encoded(samples, rate=16_000, container="wav", codec="pcm_f32le", layout="mono", picture=False):
    """`samples` has a column for each channel of `layout`. None gives a file without sound."""
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        video = output.add_stream("mpeg4", 10, width=16, height=16) if picture else None
        sound = None if samples is None else output.add_stream(codec, rate, layout=layout)
        if video:
            output.mux([*video.encode(av.VideoFrame(16, 16, "yuv420p")), *video.encode()])
        if sound:
            frame = av.AudioFrame.from_ndarray(np.float32(samples).reshape(1, -1), "flt", layout)
            frame.sample_rate, frame.pts = rate, 0
            output.mux([*sound.encode(frame), *sound.encode()])
    return file.getvalue()


def spoken(language):
    """The samples of a few sentences that espeak-ng read."""
    return read_audio((Path(__file__).parent / "speech" / f"{language}.ogg").read_bytes(), 16_000)


def noise(seconds, slope=0, level=0.05, seed=0):
    """White, or with a `slope` of 1 pink, and of 2 brown."""
    spectrum = np.fft.rfft(np.random.default_rng(seed).normal(size=int(seconds * 16_000)))
    samples = np.fft.irfft(spectrum / np.maximum(np.arange(len(spectrum)) / seconds, 20) ** (slope / 2))
    return (samples * level / samples.std()).astype(np.float32)
