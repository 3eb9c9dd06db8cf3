"""Finds where unfinished JSON began to repeat itself for ever, as a small model's does, and closes it there."""

import re
import string

_LEAST_CHARACTERS, _LEAST_ROUNDS = 100, 3
"""Of exact repetition, up to the very end."""
_DIGITS = 17
"""Of a number that never ends, which counts as a loop, as many are kept as a double holds."""
_ENDLESS_NUMBER = re.compile(r"[0-9]{40}$")
_STRING = re.compile(r'"(?:\\.|[^"\\])*"?')
_PIECE = re.compile(_STRING.pattern + "|[][{},]")


def ways_out(text: str) -> list[str]:
    """Beginnings of `text` that go round its loop once, and then close the array, string or number that loops.

    There are none if it does not end in a loop. The schema may rule any of them out.
    """
    if _ENDLESS_NUMBER.search(_STRING.sub('"', text)):
        return [text[: len(text.rstrip(string.digits)) + _DIGITS] + closing for closing in ",]}"]
    text = text.rstrip("\ufffd")  # Part of a character.
    period = next((size for size in range(1, len(text) // _LEAST_ROUNDS + 1) if _ends_in_loop(text, size)), None)
    if period is None:
        return []
    start = len(text) - period
    while start and text[start - 1] == text[start - 1 + period]:
        start -= 1
    again = start + period
    if commas := [(depth, at) for depth, at in _array_commas(text) if again - len(", ") <= at < again + period]:
        return [text[: min(commas)[1]] + "]"]
    space = text.find(" ", again - 1, again + period)
    return [text[: again if space < 0 else space] + '"']


def _ends_in_loop(text: str, period: int) -> bool:
    span = max(_LEAST_ROUNDS * period, _LEAST_CHARACTERS)
    return len(text) >= span and text[-span:-period] == text[period - span :]


def _array_commas(text: str) -> list[tuple[int, int]]:
    """The depth and the place of each comma between two elements."""
    commas, opened = [], []
    for piece in _PIECE.finditer(text):
        if piece[0] in ("[", "{"):
            opened.append(piece[0])
        elif piece[0] in ("]", "}"):
            opened.pop()
        elif piece[0] == "," and opened[-1] == "[":
            commas.append((len(opened), piece.start()))
    return commas
