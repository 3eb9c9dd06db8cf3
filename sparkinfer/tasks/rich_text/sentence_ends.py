"""Where a sentence ends beside a protected span. A model that is given two sentences often drops one."""

import re

import regex

from sparkinfer.tasks.line_wraps import ends_with_linking_word, opens_sentence
from sparkinfer.tasks.rich_text.marks import Kind, Mark

_SHOWN = {
    Kind.BREAK: "\n",
    **dict.fromkeys([Kind.OPEN, Kind.CLOSE], ""),
    **dict.fromkeys([Kind.WRAP, Kind.SPACE, Kind.DECORATION], " "),
}
_ANY_NAME = "Xxx"
"""The splitter takes a shorter one, with its full stop, for an initial."""
_LAST_WORD = regex.compile(r"(?<!\S)\p{L}{1,20}$")
_NEXT_WORDS = re.compile(r" +(\w[\w']*+)(,? [a-z])?")
_OPENS_IN_ANY_CASE = re.compile(r" +(?:i|we|they|he|she|please|thanks|thank you|it is|it's)\b", re.IGNORECASE)
_HIDDEN_STOP = regex.compile(r"(?:\.[)\]]|(?<=\p{Ll}[.!?](?:`|</\w{1,9}>)))(?= \p{Lu})")
"""The splitter sees none inside brackets or inside the span."""
_STOP_BEFORE = regex.compile(r"(?<=\p{Ll}{2}[.!?])")
"""With no space before the span, as before a footnote's mark."""
_WORDS_BEFORE = re.compile(r"\w ([a-z]+) $")


def shown_to_splitter(text: str, mark: Mark) -> str:
    if mark.kind in _SHOWN:
        return _SHOWN[mark.kind]
    if mark.kind is Kind.SPELLING or (len(mark.reads_as) == 1 and mark.kind is Kind.CHECKED):
        return mark.reads_as
    ending = text[mark.start : mark.end][-21:]
    if ending.endswith(tuple("。！？؟।")):
        return f"{_ANY_NAME}. "
    if not (word := _LAST_WORD.search(ending)):
        return _ANY_NAME
    # A name or a term may end in an initial or an abbreviation.
    return f"{_ANY_NAME} {word[0] if len(word[0]) > 1 else 'X'}"


def with_sentence_ends(text: str, marks: list[Mark]) -> list[Mark]:
    """People leave out the full stop after an emoji, a link or a path."""
    result = []
    for mark, following in zip(marks, [*marks[1:], None], strict=False):
        if mark.kind is Kind.DECORATION and _decoration_ends_sentence(text, mark):
            mark = mark._replace(kind=Kind.BREAK)
        result.append(mark)
        space = _find_space_after_sentence(text, mark) if mark.kind in (Kind.KEPT, Kind.CHECKED) else None
        if space is not None and (following is None or following.start > space):
            result.append(Mark(space, space + 1, Kind.BREAK))
    return result


def _decoration_ends_sentence(text: str, mark: Mark) -> bool:
    if not (words := _NEXT_WORDS.match(text, mark.end)):
        return False
    if opens_sentence(words[1]) or text.endswith(("! ", "? "), 0, mark.start):
        return True
    is_emoji = text[mark.start] in ":;" or not text[mark.start].isascii()
    may_open = (words[1].istitle() and words[2]) or _OPENS_IN_ANY_CASE.match(text, mark.end)
    return is_emoji and bool(may_open) and _follows_clause(text, mark)


def _find_space_after_sentence(text: str, mark: Mark) -> int | None:
    """Not in a title, where any word may have a capital, nor after a name."""
    if text[mark.start : mark.end].replace(" ", "").isalpha():
        return None
    if stop := _HIDDEN_STOP.match(text, mark.end):
        return stop.end()
    words = _NEXT_WORDS.match(text, mark.end)
    if words and words[1][0].isupper() and _STOP_BEFORE.match(text, mark.start):
        return mark.end
    return mark.end if words and words[2] and words[1][1:].islower() and opens_sentence(words[1]) else None


def _follows_clause(text: str, mark: Mark) -> bool:
    before = _WORDS_BEFORE.search(text, max(mark.start - 30, 0), mark.start)
    return bool(before and not ends_with_linking_word(before[1]))
