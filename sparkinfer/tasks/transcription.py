"""Speech to text. Recordings are read as streams, and their parts go to the model in rounds of a bounded size."""

import difflib
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import regex

from sparkinfer.audio import stream_audio, wav_file
from sparkinfer.errors import OptionError, RowError
from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import Model
from sparkinfer.models.speech_spec import SpeechSpec
from sparkinfer.options import Options, check_value, suggest
from sparkinfer.sequences import Array, Items
from sparkinfer.speech import Segment, Transcript, Utterance, may_have_speech, sample_sound
from sparkinfer.tasks.base import Column, Columns, Encoded, Task
from sparkinfer.tasks.languages import find_code
from sparkinfer.tasks.utterances import cut_at_pauses, quietest_place, silent_lead

_PARTS_A_ROUND = 48
_SEGMENTS = pa.list_(pa.struct([("text", pa.string()), ("start", pa.float64()), ("end", pa.float64())]))
_REPEATS = re.compile(r"(.{1,300}?)\1{3,}", re.DOTALL)
_LEAST_LOOP = 80
"""In characters. People too say a word several times."""
_LEAST_SECONDS_TO_HALVE = 4
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u3000-\u303f\uff00-\uffef]"
)


class _Part(NamedTuple):
    row: int
    start: float
    """In seconds from the start of the recording."""
    samples: Array


@dataclass
class _Recording:
    language: str | None
    segments: list[Segment] = field(default_factory=list)
    cut: bool = False
    failure: str | None = None


@dataclass
class _Progress:
    recordings: list[_Recording]
    unread: Iterator[_Part]
    again: deque[_Part] = field(default_factory=deque)
    """Those that the model is to hear again, before any that are unread."""
    running: list[_Part] = field(default_factory=list)


class Transcription(Task[_Progress]):
    name = "transcription"
    output = Output.TRANSCRIPT
    signatures = (("audio",),)
    reads = "binary"

    def __init__(self, model: Model, options: Options, language: str | None = None, timestamps: bool = False) -> None:
        if options.max_length:
            raise OptionError("max_length counts tokens, and this model's window is in seconds. Leave it out.")
        super().__init__(model, options)
        check_value("language", language, str | None)
        check_value("timestamps", timestamps, bool)
        self._speech = SpeechSpec.read(model.folder)
        self._language = self._speech.default_language if language is None else self._code_of(language)
        self.settings = {"timestamps": timestamps}
        fields = [("text", pa.string()), ("language", pa.string())]
        self.result_type = pa.struct(fields + [("segments", _SEGMENTS)] * timestamps)

    def _code_of(self, language: str) -> str:
        known = self._speech.languages
        if not known:
            raise OptionError(
                "This model cannot be told a language: it writes the one that it was trained on. Leave language out."
            )
        codes = set(known.values())
        if code := known.get(language.strip().strip("<|>").lower()) or find_code(language, codes):
            return code
        hint = f"Pass a language's English name, or one of these codes: {', '.join(sorted(codes))}."
        if codes == {"en"}:
            hint = "It knows only English. Choose a multilingual one."
        elif difflib.get_close_matches(language.lower(), known):
            hint = suggest(language.lower(), known)
        raise OptionError(f"This model does not transcribe {language!r}. {hint}")

    def known_good(self, width: int) -> Columns:
        return [[wav_file(sample_sound(self._speech.rate), self._speech.rate)]]

    def encode(self, columns: Columns) -> Encoded[_Progress]:
        recordings = [_Recording(self._language) for _ in columns[0]]
        return self._next_round(_Progress(recordings, self._parts(columns[0], recordings)))

    def follow_up(self, encoded: Encoded[_Progress], outputs: Array) -> Encoded[_Progress] | None:
        progress = encoded.state
        for part, transcript in zip(progress.running, outputs, strict=True):
            progress.again += self._take_in(part, transcript, progress.recordings[part.row])
        progress.running.clear()
        following = self._next_round(progress)
        return following if progress.running else None

    def decode(self, encoded: Encoded[_Progress], outputs: Array) -> pa.Array:
        recordings = encoded.state.recordings
        encoded.cut[:] = [recording.cut for recording in recordings]
        encoded.failures = {row: one.failure for row, one in enumerate(recordings) if one.failure}
        return pa.array(map(_result, recordings), self.result_type)

    def _parts(self, files: Column, recordings: list[_Recording]) -> Iterator[_Part]:
        rate, window = self._speech.rate, self._speech.window_seconds
        for row, (content, recording) in enumerate(zip(files, recordings, strict=True)):
            try:
                blocks, start = stream_audio(content, rate), 0
                if self.long_text != "window":
                    blocks = self._first_window(blocks, recording)
                for samples in cut_at_pauses(blocks, rate, window):
                    if may_have_speech(samples, rate):
                        yield _Part(row, start / rate, samples)
                    start += len(samples)
            except RowError as error:
                recording.failure = str(error)

    def _first_window(self, blocks: Iterator[Array], recording: _Recording) -> Iterator[Array]:
        seconds = self._speech.window_seconds
        room = int(seconds * self._speech.rate)
        for block in blocks:
            if len(block) > room and self.long_text == "error":
                raise RowError(f"The recording is longer than {seconds:g} seconds. Pass long_text='window'.")
            yield block[:room]
            room -= len(block)
            if room < 0:
                recording.cut = True
                return

    def _next_round(self, progress: _Progress) -> Encoded[_Progress]:
        parts = [progress.again.popleft() for _ in range(min(len(progress.again), _PARTS_A_ROUND))]
        parts += islice(progress.unread, _PARTS_A_ROUND - len(parts))
        progress.running = sorted(parts, key=lambda part: (part.row, part.start))
        utterances = [Utterance(part.samples, progress.recordings[part.row].language) for part in progress.running]
        # Speech models give 50 positions to a second.
        lengths = np.array([len(one.samples) * 50 // self._speech.rate for one in utterances], np.int64)
        owners = np.array([part.row for part in progress.running], np.int64)
        return Encoded(Items(utterances, lengths), owners, np.zeros(len(progress.recordings), bool), progress)

    def _take_in(self, part: _Part, transcript: Transcript, recording: _Recording) -> list[_Part]:
        """Adds what the model heard to the recording, and gives what it has to hear again."""
        rate, segments = self._speech.rate, [segment for segment in transcript.segments if segment.text.strip()]
        if not segments:
            return []
        # As in transformers, the first words settle the language.
        recording.language = recording.language or transcript.language
        if transcript.language != recording.language:
            return [part]
        text = "".join(segment.text for segment in segments)
        if not self._speech.is_ctc and (transcript.overran or _without_loops(text) != text):
            count = len(part.samples)
            if count >= _LEAST_SECONDS_TO_HALVE * rate:
                middle = quietest_place(part.samples, rate, count // 3, 2 * count // 3)
                return self._heard([_Part(part.row, part.start, part.samples[:middle]), self._from(part, middle)])
            segments, recording.cut = [Segment(_without_loops(text), segments[0].start, segments[-1].end)], True
        seconds, first = len(part.samples) / rate, segments[0]
        # Whisper starts its first segment within a second, however late the speech does.
        if self.settings["timestamps"] and first.start + 1 < (lead := silent_lead(part.samples, rate)) < first.end:
            segments[0] = first._replace(start=lead)
        for words, *times in segments:
            start, end = (round(part.start + min(time, seconds), 2) for time in times)
            recording.segments.append(Segment(words.strip(), start, end))
        if transcript.resume_at is None:
            return []
        return self._heard([self._from(part, round(transcript.resume_at * rate))])

    def _from(self, part: _Part, sample: int) -> _Part:
        return _Part(part.row, part.start + sample / self._speech.rate, part.samples[sample:])

    def _heard(self, parts: list[_Part]) -> list[_Part]:
        return [part for part in parts if may_have_speech(part.samples, self._speech.rate)]


def _without_loops(text: str) -> str:
    return _REPEATS.sub(lambda run: run[1] if len(run[0]) >= _LEAST_LOOP else run[0], text)


def _result(recording: _Recording) -> dict[str, Any]:
    segments = sorted(recording.segments, key=lambda segment: segment.start)
    pieces: list[str] = []
    for segment in segments:
        if pieces and not (_UNSPACED.match(pieces[-1][-1]) and _UNSPACED.match(segment.text)):
            pieces.append(" ")
        pieces.append(segment.text)
    return {"text": "".join(pieces), "language": recording.language, "segments": [one._asdict() for one in segments]}
