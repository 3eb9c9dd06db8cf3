"""Reads the bytes of a sound or video file as mono samples, at the rate that a model wants."""

import io
import wave
from collections import deque
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

import numpy as np

from sparkinfer.errors import DeviceError, RowError
from sparkinfer.sequences import Array

MOST_SECONDS = 4 * 3600
_LEAST_RATE = 1000
"""A header with a lower rate would turn a few bytes into gigabytes of samples."""
_MOST_DAMAGED_PACKETS = 8
"""A tag at a file's end, or a cut in the middle of a packet, spoils one or two."""
_CONTAINERS = (
    *("aac", "ac3", "aiff", "amr", "asf", "au", "avi", "caf", "eac3", "flac", "flv", "matroska", "mov", "mp3"),
    *("mpeg", "mpegts", "nistsphere", "ogg", "w64", "wav", "wv"),
)
# Playlists and scripts name other files and URLs, which FFmpeg would open.
_ONLY_THESE_BYTES = {"format_whitelist": ",".join(_CONTAINERS), "protocol_whitelist": "none"}


def stream_audio(content: bytes, rate: int, most_seconds: float = MOST_SECONDS) -> Iterator[Array]:
    """Short blocks of float32 samples, with the channels averaged. Raises `RowError` where it meets a fault."""
    try:
        import av
    except ImportError as error:
        raise DeviceError("Audio needs PyAV. Install sparkinfer's `media` extra.") from error

    def opened() -> Any:
        return av.open(io.BytesIO(content), "r", container_options=_ONLY_THESE_BYTES)

    try:
        with opened() as file:
            if (file.duration or 0) > most_seconds * av.time_base:
                with opened() as again:  # Refused before a model spends hours on it, if the header is right.
                    deque(_within(_frames(again), most_seconds), maxlen=0)
            # Files that were joined end to end may change their form on the way.
            for _, frames in groupby(_within(_frames(file), most_seconds), _form):
                resampler = av.AudioResampler("flt", rate=rate)
                for frame in chain(frames, [None]):
                    yield from map(_mono, resampler.resample(frame))
    except (av.FFmpegError, OSError):
        cause = "We read WAV, FLAC, MP3, Ogg, M4A, WebM and video with sound." if content else "The file is empty."
        if content[4:8] == b"ftyp":
            cause = "The MP4 or M4A file is cut short or damaged, and its index is lost."
        raise RowError(f"The bytes are not a readable recording. {cause}") from None


def read_audio(content: bytes, rate: int, most_seconds: float = MOST_SECONDS) -> Array:
    """All of `stream_audio`, in one array."""
    return np.concatenate([np.empty(0, np.float32), *stream_audio(content, rate, most_seconds)])


def wav_file(samples: Array, rate: int = 16_000) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


def _frames(file: Any) -> Iterator[Any]:
    import av

    track = file.streams.best("audio")
    if track is None:
        raise RowError("The file has no sound track.")
    damaged = decoded = 0
    for packet in file.demux(track):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            damaged += 1
            if damaged > _MOST_DAMAGED_PACKETS:
                break
        else:
            decoded += len(frames)
            yield from frames
    if damaged > min(decoded, _MOST_DAMAGED_PACKETS):
        raise RowError("The recording is damaged, and part of it cannot be read. Encode it again.")


def _within(frames: Iterator[Any], most_seconds: float) -> Iterator[Any]:
    """Counts what is decoded, since a header may give any length or none."""
    seconds = 0.0
    for frame in frames:
        if frame.sample_rate < _LEAST_RATE:
            raise RowError(f"The recording has {frame.sample_rate} samples a second, and the least is {_LEAST_RATE}.")
        seconds += frame.samples / frame.sample_rate
        if round(seconds, 3) > most_seconds:
            limit = f"{most_seconds / 3600:g} hours" if most_seconds > 3600 else f"{most_seconds:g} seconds"
            raise RowError(f"The recording is longer than the limit of {limit}. Cut it into parts.")
        yield frame


def _form(frame: Any) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _mono(frame: Any) -> Array:
    channels = frame.to_ndarray().reshape(frame.samples, -1)
    if not np.isfinite(channels).all():
        raise RowError("The recording has samples that are NaN or infinite.")
    samples: Array = channels @ np.full(channels.shape[1], 1 / channels.shape[1], np.float32)
    return samples
