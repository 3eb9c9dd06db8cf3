"""The terms and patterns that the user passes as `keep=`."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import regex

from sparkinfer.errors import OptionError
from sparkinfer.tasks.rich_text.marks import WORD_CHARACTER, Kind, Mark

Keep = Iterable[str | re.Pattern[str]]

_WORD_EDGE = f"(?:(?<!{WORD_CHARACTER})|(?!{WORD_CHARACTER}))"
_SPACE = r"(?:[^\S\n\r\t]++(?:\r?\n *+)?|\r?\n *+)"


def keep_as_json(keep: object) -> list[Any]:
    """A term stays a string, and a pattern becomes its source and flags. What this gave is taken again."""
    if isinstance(keep, str | re.Pattern):
        keep = [keep]
    if not isinstance(keep, Iterable) or isinstance(keep, dict):
        raise OptionError(f"keep must be a list of terms and compiled patterns, not of type {type(keep).__name__}.")
    items = [_item_as_json(item) for item in keep]
    return sorted(items, key=str) if isinstance(keep, set | frozenset) else items


def _item_as_json(item: object) -> Any:
    if isinstance(item, re.Pattern) and isinstance(item.pattern, str):
        return {"pattern": item.pattern, "flags": int(item.flags)}
    if isinstance(item, dict) and item.keys() == {"pattern", "flags"}:
        return item
    if isinstance(item, str) and item.strip():
        return str(item)
    what = "a blank string" if isinstance(item, str) else f"an item of type {type(item).__name__}"
    raise OptionError(f"keep holds {what}. Each item must be a term, or a pattern from re.compile on a str.")


class UserTerms:
    def __init__(self, keep: object) -> None:
        items = keep_as_json(keep)
        self._patterns = [re.compile(item["pattern"], item["flags"]) for item in items if isinstance(item, dict)]
        terms = sorted((item for item in items if isinstance(item, str)), key=len, reverse=True)
        either = "|".join(_SPACE.join(map(regex.escape, term.split())) for term in terms)
        self._terms = regex.compile(f"{_WORD_EDGE}(?:{either}){_WORD_EDGE}", regex.V1) if terms else None

    def find(self, text: str, unwrapped: str) -> Iterator[Mark]:
        """A term matches whole words, in its own case. `unwrapped` has spaces in place of the text's wraps."""
        for pattern in self._patterns:
            yield from (Mark(*found.span(), Kind.KEPT) for found in pattern.finditer(text) if found[0].strip())
        on_one_line = [
            found for pattern in self._patterns if text != unwrapped for found in pattern.finditer(unwrapped)
        ]
        terms = self._terms.finditer(unwrapped, overlapped=True) if self._terms else ()
        for found in (*on_one_line, *terms):
            if words := found[0].split():
                start, end = found.span()
                yield Mark(start, end, Kind.KEPT, rewritten=" ".join(words) if text[start:end] != found[0] else None)
