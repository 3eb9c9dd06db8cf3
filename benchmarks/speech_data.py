"""Speech made by espeak-ng from public news sentences, with the text that was spoken."""

import re
import subprocess
from functools import cache
from itertools import cycle

from benchmarks.cases import read
from sparkinfer.audio import read_audio, wav_file

RATE = 16_000
_CHARACTERS_A_SECOND = 16


def spoken(text):
    command = ["espeak-ng", "-v", "en-us", "-s", "160", "--stdin", "--stdout"]
    samples = read_audio(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout, RATE)
    return {"text": text, "content": wav_file(samples), "seconds": len(samples) / RATE}


def _passages(data, seconds, skip):
    """Figures are left out, since they can be written in several ways."""
    texts = (row["text"] for row in read(data, "wmt_en_fr")[skip:])
    sentences = (text for text in texts if re.fullmatch(r"[A-Za-z ,']{30,160}\.", text))
    for length in seconds:
        text = next(sentences)
        while len(text) < length * _CHARACTERS_A_SECOND:
            text += " " + next(sentences)
        yield spoken(text)


@cache
def clips(data, count):
    """Of 5 to 30 seconds."""
    fitting = (row for row in _passages(data, cycle((4, 14, 22, 9, 18, 6, 24, 12)), 0) if 5 <= row["seconds"] <= 30)
    return [next(fitting) for _ in range(count)]


def long_recording(data, seconds, number=0):
    return next(_passages(data, [seconds], 1500 + 200 * number))
