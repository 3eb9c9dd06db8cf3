"""Cuts a text into pieces that fit a number of tokens, at sentence ends where possible."""

import math
import re
from bisect import bisect_left
from dataclasses import dataclass, replace

from sparkinfer.models.tokenizer import Tokenizer
from sparkinfer.sequences import Array
from sparkinfer.tasks.line_wraps import Span
from sparkinfer.tasks.sentences import split_evenly, split_sentences


@dataclass(frozen=True)
class TextSplitter:
    tokenizer: Tokenizer
    text: str
    room: int
    prefix: str = ""
    """Goes before each piece, and counts towards the room."""

    def split(self, spans: list[Span]) -> list[Span]:
        """The spans, with each that is too long cut until it fits or is one character."""
        fitting = []
        for span, count in zip(spans, self._counts(spans, self.prefix).tolist(), strict=True):
            if count <= self.room or span[1] - span[0] == 1:
                fitting.append(span)
            else:
                fitting += self.split(split_evenly(self.text, span, count // self.room + 1))
        return fitting

    def pack(self, overlap: int = 0, even: bool = False) -> list[Span]:
        """Runs of sentences that fit. Each is full or, with `even`, they are of about one size."""
        units = self._units(overlap)
        totals = [0, *self._counts(units).cumsum().tolist()]
        room = self.room - int(self._counts([(0, 0)], self.prefix)[0])
        pieces: list[Span] = []
        first = 0
        while first < len(units):
            shared = min(overlap, room - (totals[first + 1] - totals[first])) if pieces else 0
            start = self._overlap_start(pieces[-1], units, first, shared) if shared > 0 else units[first][0]
            left = totals[-1] - totals[first]
            last = bisect_left(totals, totals[first] + room - shared + 1, first) - 1
            if even and left > room:
                even_size = left / math.ceil(left / room)
                last = min(last, bisect_left(totals, totals[first] + even_size, first))
            last = max(last, first + 1)
            # Sentences can take more tokens together than apart, for the white space between them.
            while (excess := self._counts([(start, units[last - 1][1])], self.prefix)[0] - self.room) > 0:
                if last == first + 1:
                    start = units[first][0]
                    break
                last = first + max((last - first) * self.room // (self.room + int(excess)), 1)
            pieces.append((start, units[last - 1][1]))
            first = last
        return pieces

    def _units(self, overlap: int) -> list[Span]:
        """Each sentence that fits is whole. The pieces of a longer one leave room for the overlap."""
        sentences = split_sentences(self.text, "en")
        narrower = replace(self, room=self.room - overlap)
        counts = self._counts(sentences, self.prefix).tolist()
        return [
            unit
            for span, count in zip(sentences, counts, strict=True)
            for unit in ([span] if count <= self.room else narrower.split([span]))
        ]

    def _overlap_start(self, previous: Span, units: list[Span], following: int, overlap: int) -> int:
        """The earliest sentence or, failing that, word from which the previous piece has `overlap` tokens left."""
        start, end = previous
        sentences = [unit[0] for unit in units[bisect_left(units, (start + 1, 0), hi=following) : following]]
        words = [start + space.end() for space in re.finditer(r"\s+", self.text[start:end])]
        for places in (sentences, words or range(start + 1, end)):
            earliest = bisect_left(places, True, key=lambda at: bool(self._counts([(at, end)])[0] <= overlap))
            if earliest < len(places):
                return places[earliest]
        return units[following][0]

    def _counts(self, spans: list[Span], prefix: str = "") -> Array:
        return self.tokenizer.encode([prefix + self.text[start:end] for start, end in spans]).lengths
