"""One sentence: how it is shown to the model, and how its markup goes back into the translation."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import regex

from sparkinfer.tasks.line_wraps import Span
from sparkinfer.tasks.rich_text.marks import CHARACTER, WORD_CHARACTER, Kind, is_word_character

STAND_INS = ("X{}", "Z{}Q")
"""Their names, in the order in which they are tried."""

_PROTECTED = (Kind.KEPT, Kind.DECORATION, Kind.CHECKED)

_WORD = f"{WORD_CHARACTER}++"
# The l' of l'eau is a word by itself, and don't is one word.
_TOKEN = regex.compile(rf"(?i:[cdjlmnst]|qu)['’](?={WORD_CHARACTER})|{_WORD}(?:['’]{_WORD})?|\s+|{CHARACTER}", regex.V1)
_ADDRESS = regex.compile(r"(?:[/\\@_$]|\w\.\w|^-)(?<!\d\.\d)[^\s`>}\])]*$")
_POSITIONAL = regex.compile(r"%[^(\d%]|%\d++(?!\$)|\{(?::.*)?\}|<|\[/?[a-z]|[*_~\[\]]+$|\]\(")
"""These are told apart by their order alone: %s, {}, a tag without a partner."""


class Part(NamedTuple):
    kind: Kind
    written: str
    reads_as: str

    @classmethod
    def prose(cls, text: str) -> "Part":
        return cls(Kind.PROSE, text, text)


class Sentence(NamedTuple):
    span: Span
    parts: list[Part]
    entities: dict[int, str]
    """How the translation's characters are to be written, for `str.translate`."""
    is_whole_text: bool = True


class StandIn(NamedTuple):
    name: str
    written: str
    touches_before: bool
    touches_after: bool
    """Whether it touches a word. The model is shown a space there, which is taken out again."""
    stands_apart: bool = False
    """A link or a path would be another one with a word joined to it, as in the German "X1-Seite"."""


@dataclass
class Phrase:
    """Words between two markers. A marker is empty if it stands outside the sentence."""

    opening: str
    start: int
    closing: str = ""
    end: int = 0
    """With `start`, its place in the source."""
    inner: list["Phrase"] = field(default_factory=list)
    found: Span | None = None
    """Its place among the translation's tokens."""


def tokenize(text: str) -> list[str]:
    """Words, spaces and single other characters."""
    return _TOKEN.findall(text)


def unused_names(pattern: str, text: str) -> Iterator[str]:
    """For stand-ins. A sentence about the BMW X1 gets X2."""
    return (name for number in count(1) if (name := pattern.format(number)) not in text)


class Source:
    """What the model is shown of a sentence: no markers, and a stand-in for each protected span."""

    def __init__(self, sentence: Sentence, pattern: str, shows_checked: bool) -> None:
        """`pattern` makes a stand-in's name from its number."""
        self._entities = sentence.entities
        self.stand_ins: list[StandIn] = []
        self.phrases: list[Phrase] = []
        self._spaces: list[tuple[int, str]] = []
        self.text = ""
        parts = sentence.parts
        prose = "".join(part.reads_as for part in parts)
        names = unused_names(pattern, prose)
        opened: list[Phrase] = []
        for i, part in enumerate(parts):
            if part.kind is Kind.CHECKED and shows_checked:
                self._add_stand_in(part.reads_as, part, parts[i + 1 :])
            elif part.kind in _PROTECTED:
                self._add_stand_in(next(names), part, parts[i + 1 :])
            elif part.kind is Kind.OPEN:
                opened.append(Phrase(part.written, len(self.text)))
            elif part.kind is Kind.CLOSE:
                self._close(opened, part.written)
            else:
                if part.kind is Kind.SPACE:
                    self._spaces.append((len(self.text), part.written))
                self.text += part.reads_as.lstrip(" ") if self.text.endswith(" ") else part.reads_as
        while opened:
            self._close(opened, "")

    def _add_stand_in(self, name: str, part: Part, later: list[Part]) -> None:
        following = next((p for p in later if p.kind not in (Kind.OPEN, Kind.CLOSE)), Part.prose(""))
        is_word = name[-1].isalnum()
        before = is_word and bool(is_word_character(self.text[-1:]))
        after = is_word and following.kind not in _PROTECTED and bool(is_word_character(following.reads_as[:1]))
        is_joined = before or after or self.text.endswith("-") or following.reads_as.startswith("-")
        stands_apart = not is_joined and bool(_ADDRESS.search(part.written[-200:]))
        self.stand_ins.append(StandIn(name, part.written, before, after, stands_apart))
        self.text += " " * before + name + " " * after

    def _close(self, opened: list[Phrase], marker: str) -> None:
        if opened:
            phrase = opened.pop()
        else:
            phrase, self.phrases = Phrase("", 0, inner=self.phrases), []
        phrase.closing, phrase.end = marker, len(self.text)
        (opened[-1].inner if opened else self.phrases).append(phrase)

    def read(self, translation: str) -> list[str] | None:
        """The translation's tokens, if each stand-in came back once, and in order where that matters."""
        names = [stand_in.name for stand_in in self.stand_ins]
        if not names:
            return tokenize(translation)
        either = "|".join(regex.escape(name) + r"(?!\d)" * name[-1].isalnum() for name in sorted(set(names))[::-1])
        pieces = regex.split(f"({either})", translation)
        ordered = [stand_in.name for stand_in in self.stand_ins if _POSITIONAL.match(stand_in.written)]
        if Counter(pieces[1::2]) != Counter(names) or [name for name in pieces[1::2] if name in ordered] != ordered:
            return None
        return [token for i, piece in enumerate(pieces) for token in ([piece] if i % 2 else tokenize(piece))]

    def write(self, tokens: list[str], in_capitals: list[Span]) -> str:
        """The translation with everything put back. Each phrase has been found in it."""
        waiting: dict[str, list[StandIn]] = {}
        for stand_in in reversed(self.stand_ins):
            waiting.setdefault(stand_in.name, []).append(stand_in)
        upper = {i for start, end in in_capitals for i in range(start, end)}
        written = [(word.upper() if i in upper else word).translate(self._entities) for i, word in enumerate(tokens)]
        for i, token in enumerate(tokens):
            if waiting.get(token):
                stand_in = waiting[token].pop()
                written[i] = stand_in.written
                for touches, beside in ((stand_in.touches_before, i - 1), (stand_in.touches_after, i + 1)):
                    neighbour = tokens[beside] if 0 <= beside < len(tokens) else ""
                    if touches and neighbour.isspace():
                        written[beside] = ""
                    elif stand_in.stands_apart and neighbour == "-":
                        written[beside] = " "
                    elif stand_in.stands_apart and neighbour.isalnum():
                        written[i] = f" {written[i]}" if beside < i else f"{written[i]} "
        left_over = self._put_back_spaces(tokens, written)
        for phrase in _innermost_first(self.phrases):
            assert phrase.found
            start, end = phrase.found
            written[start] = phrase.opening + written[start]
            written[end - 1] += phrase.closing
        return "".join(written) + left_over

    def _put_back_spaces(self, tokens: list[str], written: list[str]) -> str:
        """Each goes beside a word that it stood beside, or else about as far into the sentence."""
        free = [i for i, token in enumerate(written) if token == " " and 0 < i < len(tokens) - 1]
        left_over, previous = "", None
        for offset, space in self._spaces:
            before, after = tokenize(self.text[:offset].rstrip())[-1:], tokenize(self.text[offset:].lstrip())[:1]
            if previous and not self.text[previous[0] : offset].strip():
                written[previous[1]] += space
            elif free:
                expected = offset / len(self.text) * len(tokens)
                costs = {
                    i: abs(i - expected) - len(tokens) * (([tokens[i - 1]] == before) + ([tokens[i + 1]] == after))
                    for i in free
                }
                place = min(free, key=costs.__getitem__)
                free.remove(place)
                written[place], previous = space, (offset, place)
            else:
                left_over += space
        return left_over


def _innermost_first(phrases: list[Phrase]) -> Iterator[Phrase]:
    for phrase in phrases:
        yield from _innermost_first(phrase.inner)
        yield phrase
