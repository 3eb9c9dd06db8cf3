"""What each HTML element means for the prose in and around it."""

import re
from collections import Counter
from collections.abc import Iterator

from markdown_it.common.html_blocks import block_names

from sparkinfer.tasks.rich_text.inline import Marker
from sparkinfer.tasks.rich_text.marks import Kind, Mark, has_letter

_BLOCKS = frozenset([*block_names, "br", "button", "meta", "noscript", "pre", "select", "svg", "textarea"])
_CODE = frozenset(["code", "kbd", "math", "pre", "samp", "svg", "tt", "var"])
_SILENT = frozenset(["a", "b", "em", "font", "i", "img", "input", "span", "strong", "u", "wbr"])
"""Without a partner, these are no word of a sentence. Another name may be a placeholder, as in "Dear <name>"."""
_UNTRANSLATED = re.compile(r"""\stranslate\s*=\s*["']?no\b|[\s"'=]notranslate\b""", re.IGNORECASE)
_RAW_START = re.compile(r"`[^`\n]*`|<(!--|!\[CDATA\[|\?|%|(?:script|style)(?=[\s>]))", re.IGNORECASE)
_RAW_ENDS = {
    "!--": "-->",
    "![cdata[": r"\]\]>",
    "?": r"\?>",
    "%": "%>",
    "script": r"</script\s*>",
    "style": r"</style\s*>",
}
_IN_PROSE = re.compile(r"(?<=\w )<[^<>]*>(?= [a-z]|[.,?])")


def find_raw_text(text: str) -> Iterator[Mark]:
    """Comments, scripts and styles. They come before any other markup, since they may hold anything."""
    ends = dict(_RAW_ENDS)
    at = 0
    while start := _RAW_START.search(text, at):
        at, name = start.end(), (start[1] or "").lower()
        if name not in ends:
            continue
        if end := re.compile(ends[name], re.IGNORECASE).search(text, at):
            at = end.end()
            kind = Kind.BREAK if name.isalpha() else Kind.KEPT if name == "%" else Kind.DECORATION
            yield Mark(start.start(), at, kind)
        else:
            del ends[name]  # Searching again for each later start would take quadratic time.


def pair_markers(text: str, markers: list[Marker]) -> Iterator[Mark]:
    """The marks of tags and of markdown's markers. Those that come out as OPEN and CLOSE are well nested."""
    opened: list[Marker] = []
    counts: Counter[str] = Counter()
    for marker in sorted(markers):
        mark, name = marker
        if mark.kind is Kind.OPEN and not text.endswith("/>", mark.start, mark.end):
            opened.append(marker)
            counts[name] += 1
        elif mark.kind is Kind.CLOSE and counts[name]:
            while (opening := opened.pop()).name != name:
                counts[opening.name] -= 1
                yield _unpaired(text, opening)
            counts[name] -= 1
            yield from _paired(text, opening.mark, mark, name)
        else:
            yield _unpaired(text, marker)
    yield from (_unpaired(text, marker) for marker in opened)


def _paired(text: str, opening: Mark, closing: Mark, name: str) -> list[Mark]:
    if name in _CODE or _UNTRANSLATED.search(text, opening.start, opening.end):
        return [Mark(opening.start, closing.end, Kind.BREAK if name in _BLOCKS else Kind.KEPT)]
    if name in _BLOCKS:
        return [opening._replace(kind=Kind.BREAK), closing._replace(kind=Kind.BREAK)]
    if closing.start - opening.end < 40 and not has_letter(content := text[opening.end : closing.start]):
        return [Mark(opening.start, closing.end, Kind.KEPT if any(map(str.isdigit, content)) else Kind.DECORATION)]
    return [opening, closing]


def _unpaired(text: str, marker: Marker) -> Mark:
    mark, name = marker
    if name in _BLOCKS and (name == "br" or not _IN_PROSE.match(text, mark.start)):
        return mark._replace(kind=Kind.BREAK)
    return mark._replace(kind=Kind.DECORATION if name in _SILENT or not name[0].isalnum() else Kind.KEPT)
