"""Tells the line breaks that merely wrap a sentence from those of paragraphs, lists, addresses and signatures."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import sentencex

from sparkinfer.tasks.salutations import is_salutation

Span = tuple[int, int]

LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
LINE = re.compile(f"[^{LINE_BREAKS}]+")
LIST_MARKER = re.compile(r"(?:[-*+•◦▪‣·–]|\(?(?:\d{1,3}|[a-z]|[ivx]{2,4})\)|\d{1,3}\.)[ \t]+(?:\[[ xX]\][ \t]+)?")

_DASHES = ("- ", "– ")
_has_break = re.compile(f"[{LINE_BREAKS}]").search
_MARGIN = re.compile(r"[\s>]*")
_STANDS_ALONE = re.compile(r"#{1,6}\s|\||```|~~~|[-=]{3}|[\W_]+$|[^\t]*\t")
_FIELD = re.compile(r"[^\W\d][\w-]{0,20}(?: [\w-]{1,20}){0,2}:\s")
_CONTACT = re.compile(r"(?:https?://|www\.|[^\s@]+@)\S*[^\s.]$")
_SENTENCE_END = re.compile(r"""[.!?…。！？؟।]["'”’»」』)\]*_]{0,4}$""")
_ends_as_name = re.compile(r"\b(?:Inc|Ltd|Corp|Co|Bros|Dept|St|Ave?|Rd|Blvd|Dr|Jr|Sr|Esq|[A-Z]h?\.[A-Z])\.$").search
"""The full stop of "Widgets Inc." or "Main St." says nothing about a sentence."""
# A list item or a heading seldom ends with one of these: English, then French, German, Spanish, Italian and Dutch.
_LINKING_WORDS = frozenset(
    "a an the of to in at by for from with into than as and or but nor if that because whether not never is are was "  # noqa: SIM905
    "were be been has have had will would shall should can cannot could must don't doesn't didn't won't can't my "
    "your his its our their we i they he she very "
    "le la les un une des du de au aux et ou que qui ne pas dans pour par sur avec "
    "der das dem den ein eine einen einem einer und oder für von zum zur im dass "
    "el los las una del y en con por para il di della che het een van".split()
)
# A heading may end with one of these, but a name after it is more often its object.
_LEADING_WORDS = frozenset(
    "on about after before against between during over under through throughout towards among within without via "  # noqa: SIM905
    "near across including like since until then when while said says told called named Mr Mrs Ms Dr".split()
)
# With a capital, these begin a sentence, where any other word may be a name.
_OPENING_WORDS = frozenset(
    "a an the this that these those there here it its we you they he she my our your his her their please if when "  # noqa: SIM905
    "what why how where who which do does did don't is are was can could would in on at for to as after before with "
    "and but so no not yes all any some each every use see click thanks thank hi hello dear best kind regards "
    "le la les un une je nous vous il elle der die das ein eine ich wir sie es bitte el los las".split()
)
_NARROWEST_PAGE = 30
"""Lines of about one length that are shorter than this are more often a list than a wrapped paragraph."""


class _Line(NamedTuple):
    start: int
    end: int
    text: str
    """Without its margin: the indent, and the marks of a quoted e-mail."""
    margin: str


def find_wraps(text: str) -> list[Span]:
    """The gaps between two lines of one sentence, each from the end of a line's text to the start of the next's."""
    if not _has_break(text):
        return []
    return [wrap for block in _blocks(text) if len(block) > 1 for wrap in _wraps_in(block)]


def unwrap(text: str) -> str:
    """The text with spaces in place of each wrap. It has the same length, so offsets hold for both."""
    parts, done = [], 0
    for start, end in find_wraps(text):
        parts += [text[done:start], " " * (end - start)]
        done = end
    return "".join(parts) + text[done:]


def opens_sentence(word: str) -> bool:
    """Whether the word's capital shows that a sentence begins, where it might have shown a name."""
    return word[0].isupper() and word.lower().rstrip(",") in _OPENING_WORDS


def is_function_word(word: str) -> bool:
    return any(word.lower() in words for words in (_LINKING_WORDS, _LEADING_WORDS, _OPENING_WORDS))


def _blocks(text: str) -> Iterator[list[_Line]]:
    """Runs of lines with nothing between them that is sure to end a sentence."""
    block: list[_Line] = []
    for found in LINE.finditer(text):
        margin = _MARGIN.match(found[0])[0]  # type: ignore[index]
        content = found[0][len(margin) :].rstrip()
        start = found.start() + len(margin)
        line = _Line(start, start + len(content), content, margin)
        if block and not _may_follow(block[-1], line, text[block[-1].end : found.start()]):
            yield block
            block = []
        block.append(line)
    yield block


def _may_follow(above: _Line, below: _Line, gap: str) -> bool:
    return (
        gap.lstrip(" ") in ("\n", "\r\n", "\r")
        and above.margin.count(">") == below.margin.count(">")
        and all(line.text and not _STANDS_ALONE.match(line.text) for line in (above, below))
        and not (above.text.endswith(("\\", "{", "}")) and not _ends_with_placeholder(above.text))
    )


def _ends_with_placeholder(line: str) -> bool:
    return line.endswith("}") and "{" in line.rsplit(maxsplit=1)[-1]


def _wraps_in(block: list[_Line]) -> list[Span]:
    width = max(len(line.margin) + len(line.text) for line in block)
    # Whether a sentence ends in each line or after it, which the lines of a list or an address seldom do.
    reaches_end = [False] * (len(block) + 1)
    for i, line in reversed(list(enumerate(block))):
        reaches_end[i] = _has_sentence_end(line.text) or (
            reaches_end[i + 1] and not _starts_item(block[i + 1].text, line.text)
        )
    pairs, continued = list(pairwise(block)), False
    is_full = [len(a.margin) + len(a.text) + 1 + len(b.text.split(maxsplit=1)[0]) > width for a, b in pairs]
    has_one_dash = sum(line.text.startswith(_DASHES) for line in block) == 1
    wraps = []
    for i, (above, below) in enumerate(pairs):
        is_aside = has_one_dash and is_full[i] and _is_aside(above.text, below.text, continued)
        is_sure = is_aside or _hangs_under_item(above, below)
        continued = is_sure or _continues(above.text, below.text, is_full[i], width, reaches_end[i + 1], continued)
        wraps.append(continued)
    # The first line of a narrow page says little by itself, but it is full, and the lines after it are wrapped.
    for i in reversed(range(len(pairs) - 1)):
        wraps[i] |= wraps[i + 1] and is_full[i] and reaches_end[i + 1] and _may_begin(block[i].text, block[i + 1].text)
    return [(above.end, below.start) for (above, below), is_wrap in zip(pairs, wraps, strict=True) if is_wrap]


def _has_sentence_end(line: str) -> bool:
    if _ends_as_name(line[-12:]) and not _has_plain_word(line):
        return False
    return bool(_SENTENCE_END.search(line[-5:])) or line.endswith(":") or ". " in line


def _has_plain_word(line: str) -> bool:
    words = (word.rstrip(".!?") for word in line.split())
    return any(word.isalpha() and word.islower() and word not in _LINKING_WORDS for word in words)


def _is_aside(above: str, below: str, continued: bool) -> bool:
    """A list of one item is rarer than a dash in a sentence."""
    is_prose = (continued or len(above.split()) > 5) and above[-1].isalnum()
    return is_prose and below.startswith(_DASHES) and below[2].islower()


def _hangs_under_item(above: _Line, below: _Line) -> bool:
    is_indented = bool(LIST_MARKER.match(above.text)) and len(below.margin) > len(above.margin)
    is_own_line = LIST_MARKER.match(below.text) or _FIELD.match(below.text) or _CONTACT.match(below.text)
    is_open = above.text[-1] != ":" and not _SENTENCE_END.search(above.text[-5:])
    return is_indented and is_open and below.text[0].islower() and not is_own_line


def _may_begin(above: str, below: str) -> bool:
    return (above[-1].isalnum() or above[-1] == ",") and not (
        _starts_item(below, above)
        or is_salutation(above)
        or _FIELD.match(above)
        or _CONTACT.match(above)
        or opens_sentence(below.split(maxsplit=1)[0])
    )


def _starts_item(line: str, above: str) -> bool:
    """A dash or a number after a linking word, as in "rose by\\n3. Then", is the sentence's own."""
    return bool(LIST_MARKER.match(line)) and not (
        line[0].isdigit() and ends_with_linking_word(above) and not LIST_MARKER.match(above)
    )


def ends_with_linking_word(line: str) -> bool:
    last = line.rsplit(maxsplit=1)[-1].replace("’", "'")
    # In "Plan A" and "Sign In", the capital shows that the word links nothing.
    return (last.lower() if last == "I" or (line.isupper() and len(last) > 1) else last) in _LINKING_WORDS


def _continues(above: str, below: str, is_full: bool, width: int, reaches_end: bool, continued: bool) -> bool:
    """Whether `below` goes on with the sentence of `above`.

    Args:
        is_full: The first word below would not have fitted above.
        width: That of the longest line around.
        reaches_end: A sentence ends in `below` or a later line.
        continued: `above` itself goes on from the line before it.
    """
    if _starts_item(below, above) or is_salutation(above) or (_FIELD.match(above) and _FIELD.match(below)):
        return False
    words, first = above.split(), below.split(maxsplit=1)[0]
    is_lower = first.lstrip("\"'“‘(*_[")[:1].islower() and first.islower()
    if _SENTENCE_END.search(above[-5:]):
        # A line of an address may end in one too: "Widgets Inc.", "500 Main St.".
        is_sentence = continued or (is_lower and not _CONTACT.match(below)) or _are_prose(above, below, reaches_end)
        may_wrap = is_sentence and (is_full or is_lower or width < _NARROWEST_PAGE)
        return may_wrap and _ends_in_abbreviation(words[-1], first)
    if above.endswith(":"):
        return is_full and is_lower and reaches_end and width >= _NARROWEST_PAGE and not _CONTACT.match(below)
    if ends_with_linking_word(above) and (is_lower or reaches_end or is_full or above.isupper() or len(words) > 3):
        return len(words) > 1 or continued or reaches_end
    if _CONTACT.match(below) or _CONTACT.match(above):
        return is_full and reaches_end and (continued or is_lower or len(words) > 5)
    is_wrapped_page = is_full and width >= _NARROWEST_PAGE
    if is_lower:
        begins_sentence = above.lstrip("\"'“‘(*_[")[:1].isupper()
        return reaches_end or continued or (begins_sentence and len(words) > 1) or (is_wrapped_page and width >= 50)
    if _FIELD.match(above) and not is_wrapped_page:
        return False
    if above.isupper() and below.isupper():
        return is_full and (reaches_end or continued) and (len(words) > 2 or continued)
    if not any(map(str.islower, above)) and not any(map(str.isupper, above)):  # A script without capitals.
        return reaches_end and len(above) >= max(width * 3 // 4, 10)
    if opens_sentence(first) or not (reaches_end or (continued and is_wrapped_page)):
        return False
    if words[-1] in _LEADING_WORDS or (continued and (is_full or above.endswith(","))):
        return True
    # A heading has few words in lower case, and links them: "Terms of Sale".
    lower = [word for word in words[1:] if word.islower()]
    is_long = len(above) >= width // 2 or len(lower) > 3 or ", " in above
    if words[-1][0].isupper() and is_long and not _LINKING_WORDS.issuperset(lower):
        return True  # The break is inside a name.
    if lower and above.endswith(","):
        return True
    is_prose = len(lower) >= 2 or (words[0].lower() in _OPENING_WORDS and len(words) > 2)
    if not is_prose or (first.endswith(("ed", "ing")) and words[-1].islower()):
        return False
    return is_full or above.endswith(",") or not first[0].isupper()


def _are_prose(above: str, below: str, reaches_end: bool) -> bool:
    words = above.split()
    if opens_sentence(words[0]) or (words[-1][:-1] in _LEADING_WORDS and not words[0][0].isdigit()):
        return True
    if not reaches_end:
        return _has_plain_word(above) and len(words) > 6
    return _has_plain_word(above) or (_has_plain_word(below) and not opens_sentence(below.split()[0]))


def _ends_in_abbreviation(last: str, following: str) -> bool:
    shown = f"See {last[-20:]} {following[:20]}"
    return last.endswith(".") and len(sentencex.get_sentence_boundaries("en", shown)) == 1
