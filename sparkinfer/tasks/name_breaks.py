"""Line breaks between words with capitals: those that a name goes on across, and those that part two names."""

import re

import regex

from sparkinfer.tasks.line_wraps import LINE, LINE_BREAKS, unwrap

_NEXT_LINE = re.compile(r"\r?\n *(\S+)")
_BETWEEN_NAMES = regex.compile(rf"[{LINE_BREAKS}](?<=\b\p{{Lu}}\w*[ \t]*.)(?=\s*+\p{{Lu}})", regex.DOTALL)
_NEARBY_LINES = 2
_NARROWEST_PAGE = 18
_WITHIN_NAMES = re.compile("of|the|and|for|v[ao]n|zu|ter|d[aeiou][lnrs]?|della|l[ae]s?|[ae]l|b[ei]n|y|e")


def separate_names(text: str) -> str:
    """Puts a comma in place of each break between two names. WordPiece shows a model no break, and so one long name."""
    return _BETWEEN_NAMES.sub(",", text)


def unwrap_names(text: str) -> str:
    """As `unwrap`, which has only the text to go by, and so keeps many breaks between two words with capitals.

    Here the model has the last word on whether two such words are one name. So a break need only look like a wrap:
    it ends a full line, in prose, and no list of names follows.
    """
    lines = list(LINE.finditer(text))
    if len(lines) < 2:
        return text
    unwrapped, parts, done = unwrap(text), [], 0
    for i in range(len(lines) - 1):
        start, end = lines[i].end(), lines[i + 1].start()
        above, below = lines[i][0].rstrip(), lines[i + 1][0].rstrip()
        first, following = _next_word(text, start), _next_word(text, lines[i + 1].end())
        if not (above and above.rsplit(maxsplit=1)[-1][0].isupper() and first[:1].isupper()):
            continue
        width = max(len(line[0]) for line in lines[max(i - _NEARBY_LINES, 0) : i + 2 + _NEARBY_LINES])
        if following and below[-1].isalpha() and not _is_prose(below) and len(f"{below} {following}") <= width:
            gap = text[start:end]
        elif len(f"{above} {first}") > width and (_is_prose(above) or (_is_prose(below) and width >= _NARROWEST_PAGE)):
            gap = " " * (end - start)
        else:
            continue
        parts += [unwrapped[done:start], gap]
        done = end
    return "".join(parts) + unwrapped[done:]


def _next_word(text: str, line_end: int) -> str:
    """Empty at the end of a paragraph."""
    found = _NEXT_LINE.match(text, line_end)
    return found[1] if found else ""


def _is_prose(line: str) -> bool:
    return any(word.isalpha() and word.islower() and not _WITHIN_NAMES.fullmatch(word) for word in line.split())
