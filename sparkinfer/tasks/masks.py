"""Fill-mask on texts with several masks, and on texts that are longer than the window."""

import re
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

_MOST_CHARACTERS_A_TOKEN = 16
_SPACE = re.compile(r"\s+")

Candidates = list[dict[str, Any]]


class Excerpt(NamedTuple):
    """The part of a text that the model sees to fill one of its masks."""

    whole: str
    start: int
    end: int
    mask: int
    """Which of the excerpt's masks."""

    @property
    def text(self) -> str:
        return self.whole[self.start : self.end]

    def candidates(self, output: list[Any]) -> Candidates:
        """From the pipeline's output for the excerpt, with the rest of the text around each `sequence`."""
        before, after = self.whole[: self.start], self.whole[self.end :]
        every = by_mask(output)
        candidates = every[min(self.mask, len(every) - 1)]  # A failed input has another's output in its place.
        return [one | {"sequence": before + one["sequence"] + after} for one in candidates]


def excerpt_around(mask: re.Match[str], fits: Callable[[str], bool], window: int) -> Excerpt:
    """As much of the text on both sides as fits."""
    text = mask.string

    def span(reach: int) -> slice:
        return slice(max(mask.start() - reach, 0), min(mask.end() + reach, len(text)))

    reaches = range(window * _MOST_CHARACTERS_A_TOKEN)
    too_far = bisect_left(reaches, True, key=lambda reach: not fits(text[span(reach)]))
    widest = span(max(too_far - 1, 0))
    start, end = widest.start, widest.stop
    # Whole words, in a script that has spaces.
    if start and (space := _SPACE.search(text, start, mask.start())):
        start = space.end()
    if end < len(text) and (spaces := list(_SPACE.finditer(text, mask.end(), end))):
        end = spaces[-1].start()
    return Excerpt(text, start, end, text.count(mask[0], start, mask.start()))


def by_mask(output: list[Any]) -> list[Candidates]:
    """The pipeline gives one mask's candidates as they are, and a list of such lists for several masks."""
    return output if output and isinstance(output[0], list) else [output]
