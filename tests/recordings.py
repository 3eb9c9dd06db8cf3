"""Sound files, made on the spot."""

import io

import av
import numpy as np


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
