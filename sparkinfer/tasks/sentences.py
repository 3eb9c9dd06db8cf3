"""Cuts text into sentences, and sentences into smaller pieces, as spans that leave out only white space."""

import math
import re
from itertools import pairwise

import sentencex

from sparkinfer.tasks.line_wraps import LINE, Span, unwrap

_BREAKS = [re.compile(pattern) for pattern in (r"[.!?;:]\s|[。！？；：]", r"[,)]\s|[，、]", r"\s")]
_QUOTES = re.compile(r"""["“”„«»‹›「」『』()（）]|(?<!\w)['‘’]|['‘’](?!\w)""")
_INNER_START = re.compile(r"(?:(?<=[.!?]\s)|(?<=[.!?]\s\s)|(?<=[。！？]))\w")
_BLOCK = 8192


def split_sentences(text: str, language: str) -> list[Span]:
    """A line break ends a sentence, unless it only wraps one."""
    return split_lines(unwrap(text), language)


def split_lines(text: str, language: str) -> list[Span]:
    """The sentences of each line."""
    cuts = [0]
    for line in LINE.finditer(text):
        start, end = line.span()
        # The splitter's time grows faster than its input, so it is shown a long line in blocks.
        while start < end:
            stop = min(start + _BLOCK, end)
            found = [start + cut for cut in _sentence_starts(text[start:stop], language)]
            if stop == end:
                found.append(end)
            elif not found:
                found.append(_break_near(text, start, stop))
            cuts += found
            start = found[-1]
    return _trimmed(text, [*cuts, len(text)])


def _sentence_starts(text: str, language: str) -> list[int]:
    """The splitter keeps a quotation whole, but a model drops sentences from one as from any other text."""

    def starts(shown: str) -> set[int]:
        return {found["start_index"] for found in sentencex.get_sentence_boundaries(language, shown)}

    cuts, unquoted = starts(text), _QUOTES.sub("_", text)
    if unquoted != text:
        cuts |= {cut for cut in starts(unquoted) if _INNER_START.match(text, cut) and not text[cut].islower()}
    return sorted(cut for cut in cuts if 0 < cut < len(text))


def split_evenly(text: str, span: Span, parts: int) -> list[Span]:
    """At least `parts` pieces of about one size, cut at a clause or a space where there is one."""
    start, end = span
    size = math.ceil((end - start) / parts)
    cuts = [start]
    while end - cuts[-1] > size * 5 // 4:
        cuts.append(_break_near(text, cuts[-1] + size * 3 // 4, cuts[-1] + size * 5 // 4))
    return _trimmed(text, [*cuts, end])


def _break_near(text: str, start: int, end: int) -> int:
    """The best place to cut in (start, end]."""
    for pattern in _BREAKS:
        if found := [match.end() for match in pattern.finditer(text, start, end)]:
            return found[-1]
    return end


def _trimmed(text: str, cuts: list[int]) -> list[Span]:
    spans = []
    for start, end in pairwise(cuts):
        piece = text[start:end]
        if size := len(piece.strip()):
            first = end - len(piece.lstrip())
            spans.append((first, first + size))
    return spans
