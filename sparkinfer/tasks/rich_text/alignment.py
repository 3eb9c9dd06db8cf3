"""Finds a phrase in the translation of its sentence.

Markers that a model is shown spoil its word order and agreement. So the sentence is translated without them, and other
translations serve only to say where they go.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import islice

from sparkinfer.tasks.line_wraps import Span
from sparkinfer.tasks.rich_text.marked_sentence import STAND_INS, Phrase, tokenize, unused_names
from sparkinfer.tasks.rich_text.marks import has_letter, is_word_character
from sparkinfer.tasks.rich_text.turns import Turns, translate_alone
from sparkinfer.tasks.rich_text.vocabulary import Vocabulary

_SURE, _LIKELY = 0.8, 0.5
"""How like a phrase's own translation a part of the sentence's is."""
_POSITION_WEIGHT = 0.1
"""Between two places that are about as like the phrase, the one nearer to where it is expected wins."""


@dataclass(frozen=True)
class Aligner:
    source: str
    tokens: list[str]
    """The translation's."""
    vocabulary: Vocabulary

    def place(self, phrases: list[Phrase], within: Span) -> Turns[bool]:
        """Sets each phrase's `found`: inside that of the one around it, and apart from those beside it."""
        free = set(range(*within))
        # A phrase whose other marker is outside the sentence reaches to the sentence's edge, and so is placed first.
        for phrase in sorted(phrases, key=lambda phrase: bool(phrase.opening and phrase.closing)):
            start, end = self._whole_words(phrase.start, phrase.end)
            if not (span := (yield from self._find(start, end, free))):
                return False
            span = self._tidy(span, self.source[start:end], free)
            phrase.found = (span[0] if phrase.opening else within[0], span[1] if phrase.closing else within[1])
            if not free.issuperset(range(*phrase.found)):
                return False
            free.difference_update(range(*phrase.found))
            if not (yield from self.place(phrase.inner, phrase.found)):
                return False
        return True

    def find_all(self, phrases: list[str]) -> Turns[list[Span]]:
        """The places of those that can be found."""
        spans = []
        for phrase in phrases:
            start = self.source.find(phrase)
            spans.append((yield from self._find(start, start + len(phrase), set(range(len(self.tokens))))))
        return [span for span in spans if span]

    def _whole_words(self, start: int, end: int) -> Span:
        source = self.source
        while start < end and source[start].isspace():
            start += 1
        while start < end and source[end - 1].isspace():
            end -= 1
        while start and is_word_character(source[start - 1]) and is_word_character(source[start : start + 1]):
            start -= 1
        while end and is_word_character(source[end - 1]) and is_word_character(source[end : end + 1]):
            end += 1
        return start, end

    def _tidy(self, span: Span, words: str, free: set[int]) -> Span:
        """It has punctuation at an edge only if the phrase has, and does not part l' from its word.

        Markdown would also take no notice of a marker between punctuation and a letter.
        """
        tokens, (start, end) = self.tokens, span
        if end in free and tokens[end - 1][-1] in "'’" and tokens[end][0].isalnum():
            end += 1
        while end - start > 1 and _is_loose(tokens[start], words[:1], "".join(tokens[start - 1 : start])[-1:]):
            start += 1
        while end - start > 1 and _is_loose(tokens[end - 1][-1], words[-1:], "".join(tokens[end : end + 1])[:1]):
            end -= 1
        return start, end

    def _find(self, start: int, end: int, free: set[int]) -> Turns[Span | None]:
        """By the phrase as it is written; by its own translation; or by the sentence's, with markers around it."""
        source, tokens = self.source, self.tokens
        words, expected = source[start:end], (start + end) / 2 / len(source)
        if words == source.strip() and len(free) == len(tokens):
            return 0, len(tokens)
        likeness, found = _most_similar(tokenize(words), tokens, free, expected)
        if likeness == 1 and not (words.islower() and len(words) < 5):  # A name or a stand-in, not a false friend.
            return found
        if has_letter(words) and len(words) > 4:
            (alone,) = yield from translate_alone([words])
            likeness, found = _most_similar(tokenize(alone.text), tokens, free, expected)
            if likeness >= _SURE and self._has_likely_size(found, words):
                return found
        last_resort = found if likeness >= _LIKELY else None
        first, second = islice(unused_names(STAND_INS[0], source), 2)
        for opening, closing in (("[", "]"), (f"{first} ", f" {second}"), ("(", ")")):
            if opening in source or closing in source or any(map(self.vocabulary.lacks, opening + closing)):
                continue
            (marked,) = yield [f"{source[:start]}{opening}{words}{closing}{source[end:]}"]
            other = tokenize(marked.text)
            markers = _find_markers(other, opening.strip(), closing.strip(), len(tokenize(words)))
            if markers and (between := self._find_between(other, *markers, free)):
                if opening.strip() in other and closing.strip() in other and self._has_likely_size(between, words):
                    return between
                last_resort = last_resort or between
        return last_resort

    def _has_likely_size(self, span: Span, words: str) -> bool:
        """A model that is given half a phrase often translates less, or more."""
        expected = len(words) * sum(map(len, self.tokens)) / len(self.source)
        return 0.7 * expected - 2 <= sum(map(len, self.tokens[slice(*span)])) <= 2 * expected + 8

    def _find_between(self, other: list[str], start: int, end: int, free: set[int]) -> Span | None:
        """The words that stand between two markers in another translation of the sentence."""
        phrase = other[start + 1 : end] if any(token[0].isalnum() for token in other[start + 1 : end]) else []
        likeness, found = _most_similar(phrase, self.tokens, free, (start + end) / 2 / len(other))
        if likeness >= _SURE:
            return found
        between = _between_same_words(start, end, other, self.tokens, free)
        if likeness < _LIKELY or (between and between[0] < found[1] and found[0] < between[1]):
            return between
        return found


def _find_markers(tokens: list[str], opening: str, closing: str, size: int) -> Span | None:
    """Where only one came back, the phrase is taken to have `size` tokens still."""
    match [i for i, token in enumerate(tokens) if token in (opening, closing)]:
        case [start, end] if tokens[start] != tokens[end]:
            return start, end
        case [only]:
            return (only, only + size + 2) if tokens[only] == opening else (max(only - size - 2, -1), only)
    return None


def _is_loose(edge: str, phrase_edge: str, outside: str) -> bool:
    is_stray = outside.isalnum() or (phrase_edge.isalnum() and edge not in "%$€£")
    return edge.isspace() or (is_stray and not is_word_character(edge[0]) and not edge[0].isalnum())


def _trigrams(token: str) -> list[str]:
    padded = f" {token.casefold()} ".replace("’", "'")
    return [] if token.isspace() else [padded[i : i + 3] for i in range(len(padded) - 2)]


def _most_similar(phrase: list[str], tokens: list[str], free: Collection[int], expected: float) -> tuple[float, Span]:
    """The run of free tokens that is most like the phrase, and how like it: Dice's coefficient over trigrams.

    Args:
        expected: Where the phrase's middle should be, from 0 to 1.
    """
    wanted = Counter(trigram for token in phrase for trigram in _trigrams(token))
    trigrams, total = list(map(_trigrams, tokens)), wanted.total()
    best = (0.0, 0.0, (0, 0))
    for start in (i for i in free if trigrams[i]):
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


def _between_same_words(start: int, end: int, other: list[str], tokens: list[str], free: set[int]) -> Span | None:
    """What stands in `tokens` between the words that stand before `start` and after `end` in another translation."""
    ours, theirs = ([i for i, token in enumerate(side) if not token.isspace()] for side in (tokens, other))
    matcher = SequenceMatcher(None, [other[i].casefold() for i in theirs], [tokens[i].casefold() for i in ours], False)
    same = [(theirs[a + k], b + k) for a, b, size in matcher.get_matching_blocks() for k in range(size)]
    first = max((b for a, b in same if a < start), default=-1) + 1
    last = min((b for a, b in same if a > end), default=len(ours))
    words = [k for k, i in enumerate(ours) if i in free and tokens[i][0].isalnum()]
    # The phrase may have no word of its own there, as "to" in "listen to". It then takes the nearest.
    inside = [k for k in words if first <= k < last] or sorted(words, key=lambda k: abs(k - first))[:1]
    chosen = [ours[k] for k in inside]
    is_whole = chosen and free.issuperset(range(chosen[0], chosen[-1]))
    return (chosen[0], chosen[-1] + 1) if is_whole and matcher.ratio() > 0.4 else None
