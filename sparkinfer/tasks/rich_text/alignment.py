"""Finds a phrase in the translation of its sentence."""

from collections import Counter
from collections.abc import Collection
from difflib import SequenceMatcher

from sparkinfer.tasks.lines import Span

_POSITION_WEIGHT = 0.1
"""Between two places that are about as like the phrase, the one nearer to where it is expected wins."""


def _trigrams(token: str) -> list[str]:
    padded = f" {token.casefold()} "
    return [] if token.isspace() else [padded[i : i + 3] for i in range(len(padded) - 2)]


def find_similar(phrase: list[str], tokens: list[str], free: Collection[int], expected: float) -> tuple[float, Span]:
    """The run of free tokens that is most like the phrase, and how like it: Dice's coefficient over trigrams.

    Args:
        expected: Where the phrase's middle should be, from 0 to 1.
    """
    wanted = Counter(trigram for token in phrase for trigram in _trigrams(token))
    trigrams, total = list(map(_trigrams, tokens)), wanted.total()
    best = (0.0, 0.0, (0, 0))
    for start in (i for i in sorted(free) if trigrams[i]):
        left, shared, size, end = dict(wanted), 0, 0, start
        while end in free and size <= 2 * total:
            for trigram in trigrams[end]:
                if left.get(trigram):
                    left[trigram] -= 1
                    shared += 1
            size, end = size + len(trigrams[end]), end + 1
            if shared and trigrams[end - 1]:
                likeness = 2 * shared / (size + total)
                distance = abs((start + end) / 2 / len(tokens) - expected)
                best = max(best, (likeness - _POSITION_WEIGHT * distance, likeness, (start, end)))
    return best[1:]


def find_by_context(span: Span, other: list[str], tokens: list[str]) -> Span | None:
    """What stands in `tokens` between the words that stand around `span` in another translation."""
    ours, theirs = ([i for i, token in enumerate(side) if not token.isspace()] for side in (tokens, other))
    matcher = SequenceMatcher(None, [other[i].casefold() for i in theirs], [tokens[i].casefold() for i in ours], False)
    same = [(theirs[a + k], b + k) for a, b, size in matcher.get_matching_blocks() for k in range(size)]
    first = max((b for a, b in same if a < span[0]), default=-1) + 1
    last = min((b for a, b in same if a >= span[1]), default=len(ours))
    size = sum(span[0] <= i < span[1] for i in theirs)
    return (ours[first], ours[last - 1] + 1) if 0 < last - first <= size + 3 and matcher.ratio() > 0.5 else None
