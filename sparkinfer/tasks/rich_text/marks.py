"""The stretches of a text that are not plain prose, and the text as it reads without them."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import NamedTuple

import regex

from sparkinfer.tasks.line_wraps import Span

WORD_CHARACTER = (
    r"[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]]"
)
"""Of the scripts that end each word with a space. A pattern that uses it needs `regex.V1`."""
CHARACTER = r"(?:\P{M}\p{M}*+|\p{M}++)"
"""With its accents. A grapheme cluster would do, but takes quadratic time on a run of flags."""

has_letter = regex.compile(r"\p{L}").search
is_word_character = regex.compile(WORD_CHARACTER, regex.V1).fullmatch


class Kind(Enum):
    PROSE = auto()
    BREAK = auto()
    """Structure that no sentence crosses: a list marker, a block's tag, a code fence."""
    KEPT = auto()
    """A word of its sentence that must not change. The model sees a stand-in."""
    DECORATION = auto()
    """Kept too, but no part of a sentence that it begins or ends: an emoji, an image."""
    CHECKED = auto()
    """Kept too, but the model first sees what it reads as, which it usually copies: `&euro;`, a domain, a name."""
    SPELLING = auto()
    """Another way to write a character of the prose, such as `&eacute;` or `&amp;`."""
    OPEN = auto()
    CLOSE = auto()
    """The markers around a phrase: inline tags, emphasis, a link."""
    WRAP = auto()
    """A line break inside a sentence. It reads as a space, and is not written again."""
    SPACE = auto()
    """It reads as a space, and is written again: `&nbsp;`, or a `<br>` inside a sentence."""


class Mark(NamedTuple):
    start: int
    end: int
    kind: Kind
    reads_as: str = ""
    """For CHECKED and SPELLING."""
    rewritten: str | None = None
    """A term that a wrap has split is written on one line, like its sentence."""


def merge(marks: Iterable[Mark]) -> list[Mark]:
    """In order, with no overlap. The outer of two marks wins, or the first given; two that cross are kept as one."""
    merged: list[Mark] = []
    for mark in sorted(marks, key=lambda mark: (mark.start, -mark.end)):
        if not merged or mark.start >= merged[-1].end:
            merged.append(mark)
        elif mark.end > merged[-1].end:
            both_break = mark.kind is merged[-1].kind is Kind.BREAK
            merged[-1] = Mark(merged[-1].start, mark.end, Kind.BREAK if both_break else Kind.KEPT)
    return merged


def overwrite(text: str, marks: Iterable[Mark], filler: Callable[[Mark], str]) -> str:
    """The text with each mark filled with one character, so that offsets hold for both."""
    return View(text, marks, lambda mark: filler(mark) * (mark.end - mark.start)).text


class View:
    """A text with something shown in place of each mark. The marks are in order, and do not overlap."""

    def __init__(self, text: str, marks: Iterable[Mark], show: Callable[[Mark], str]) -> None:
        self._marks = list(marks)
        self._starts: list[int] = []
        self._ends: list[int] = []
        parts, done, length = [], 0, 0
        for mark in self._marks:
            shown = show(mark)
            parts += [text[done : mark.start], shown]
            self._starts.append(length + mark.start - done)
            done, length = mark.end, self._starts[-1] + len(shown)
            self._ends.append(length)
        self.text = "".join(parts) + text[done:]

    def source_span(self, span: Span) -> Span:
        """Without the hidden marks at its edges. A mark that is cut goes with the span that holds its beginning."""
        start, end = span
        return self._source(start, bisect_right(self._ends, start)), self._source(end, bisect_left(self._starts, end))

    def _source(self, offset: int, marks_before: int) -> int:
        if marks_before < len(self._marks) and self._starts[marks_before] < offset:
            marks_before += 1
        if not marks_before:
            return offset
        return self._marks[marks_before - 1].end + max(offset - self._ends[marks_before - 1], 0)
