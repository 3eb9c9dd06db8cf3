"""The white space and the markers that lay a text out: wraps, indents, list markers and columns."""

import re
from bisect import bisect_left
from collections.abc import Iterator

from sparkinfer.tasks.line_wraps import LINE, LIST_MARKER, find_wraps
from sparkinfer.tasks.rich_text.blocks import CELL_BORDER
from sparkinfer.tasks.rich_text.marks import Kind, Mark, View, merge, overwrite

_MARGIN = re.compile(
    rf"""(?:
        [\s>\ufeff]+ | {LIST_MARKER.pattern} | \#{{1,6}}\ +
        | \d+(?:\.\d+)+\.\ + | [A-Z]\)\ + | [a-z]\.\ + | [-=]{{3,}}+
        | [\u2190-\u21ff\u25a0-\u27bf]\ +  # An arrow or a shape as a bullet.
        | \[\^[\w-]+\]:\ +  # A footnote.
    ){{1,20}}""",
    re.VERBOSE,
)
_COLUMN_GAP = re.compile(r"\t+| {3,}|(?<= )[|•·](?= )|(?<= )#+$|(?<![-=])[-=]{3,}+ *+$|\\$")
_WRITTEN_LINE_BREAK = re.compile(r"<br\b|\\n|\\r\\n", re.IGNORECASE)
_PARAGRAPH_TAG = re.compile(r"<(?:p|li|h[1-6]|t[dh]|dd)\b[^>]*>", re.IGNORECASE)
_PARAGRAPH_START, _OTHER_BREAK = "\x1d", "\x1e"
_HTML_PARAGRAPH = re.compile(f"{_PARAGRAPH_START}[^{_PARAGRAPH_START}{_OTHER_BREAK}]*(?={_OTHER_BREAK})")
_GAP_IN_SENTENCE = re.compile(r"(?<=[^\s.!?:。])[ \t]*+\r?\n[ \t]*+(?=\w)")


def find_layout(text: str, markup: list[Mark]) -> list[Mark]:
    r"""A <br> or a \n that only wraps a sentence is among them, as a SPACE."""
    inside_sentences = list(_find_wraps(text, markup))
    margins = _find_margins(overwrite(text, merge([*inside_sentences, *markup]), lambda _: "\0"))
    return [*inside_sentences, *margins]


def _find_wraps(text: str, markup: list[Mark]) -> Iterator[Mark]:
    def show(mark: Mark) -> str:
        if mark.kind is not Kind.BREAK:
            return "code" if mark.kind is Kind.KEPT else mark.reads_as
        if _WRITTEN_LINE_BREAK.match(text, mark.start):
            return "\n"
        return _PARAGRAPH_START if _PARAGRAPH_TAG.fullmatch(text, mark.start, mark.end) else _OTHER_BREAK

    view = View(text, markup, show)
    likely = set(find_wraps(view.text))
    # In a paragraph of HTML there is no need to guess: a browser shows a line break as a space.
    paragraphs = _HTML_PARAGRAPH.finditer(view.text)
    gaps = {gap.span() for found in paragraphs for gap in _GAP_IN_SENTENCE.finditer(view.text, *found.span())}
    for span in sorted(likely | gaps):
        start, end = view.source_span(span)
        inside = markup[bisect_left(markup, (start,)) : bisect_left(markup, (end,))]
        tags = [mark._replace(kind=Kind.SPACE) for mark in inside if mark.kind is Kind.BREAK]
        if tags and span not in likely:
            continue
        yield from tags
        edges = [start, *(offset for mark in inside for offset in mark[:2]), end]
        for a, b in zip(edges[::2], edges[1::2], strict=True):
            if a < b:  # Two spaces before a line break are markdown's <br>.
                yield Mark(a, b, Kind.SPACE if text.startswith(("  \n", "  \r"), a, b) else Kind.WRAP)


def _find_margins(text: str) -> Iterator[Mark]:
    """Each line's indent, quotation marks and list or heading marker, and the gaps between its columns."""
    for line in LINE.finditer(text):
        start, end = line.span()
        if margin := _MARGIN.match(text, start, end):
            yield Mark(start, start := margin.end(), Kind.BREAK)
        gaps = CELL_BORDER if text.startswith("|", start) else _COLUMN_GAP
        yield from (Mark(*gap.span(), Kind.BREAK) for gap in gaps.finditer(text, start, end))
