"""What one model's tokenizer would lose or misread in a text."""

import unicodedata
from collections.abc import Iterator
from functools import lru_cache

import regex

from sparkinfer.models.spec import TokenizerSpec
from sparkinfer.models.tokenizer import Tokenizer
from sparkinfer.tasks.base import has_content
from sparkinfer.tasks.rich_text.marks import CHARACTER, WORD_CHARACTER, Kind, Mark

_CHARACTERS = regex.compile(CHARACTER)
_WORDS = regex.compile(
    rf"(?P<number>\d++(?:[.,]\d++)*+(?!{WORD_CHARACTER}))|{WORD_CHARACTER}++|(?P<space> ++)|{CHARACTER}", regex.V1
)
_NAME = regex.compile(r"\p{Lu}[\p{L}\p{M} ]{3,60}")
_OPERATORS = "=+>"
_PLAINER = {**dict.fromkeys("´`ʼ’", "'"), **dict.fromkeys("‐‑", "-")}
"""What these mean between two letters."""


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, spec: TokenizerSpec) -> None:
        self._tokenizer, self._unknown = tokenizer, spec.unknown_id
        spellings = sorted(spec.control_tokens, key=len, reverse=True)
        self._controls = regex.compile(r"\L<spellings>", spellings=spellings) if spellings else None
        self.lacks = lru_cache(1 << 16)(self._lacks)
        self.rarity = lru_cache(1 << 14)(self._rarity)

    def find_control_tokens(self, text: str) -> Iterator[Mark]:
        if self._controls:
            yield from (Mark(*found.span(), Kind.KEPT) for found in self._controls.finditer(text))

    def find_unknown(self, text: str) -> list[Mark]:
        """The words and symbols with a character that the model lacks. A symbol or a unit takes its number along."""
        lacking = set(filter(self.lacks, set(text if text.isascii() else _CHARACTERS.findall(text))))
        if not lacking:
            return []
        marks: list[Mark] = []
        operand: tuple[int, int] | None = None
        takes_number = False
        for word in _WORDS.finditer(text):
            (start, end), written = word.span(), word[0]
            if word["space"]:
                continue
            follows = marks and marks[-1].kind is Kind.KEPT and marks[-1].end >= start - (text[start - 1] == " ")
            if lacking.isdisjoint(_CHARACTERS.findall(written)):
                # The letters of x^n and the rest of <= are no words either.
                is_short = len(written) == 1 and (written.isalpha() or written in _OPERATORS)
                is_taken = follows and takes_number and (word["number"] or (is_short and marks[-1].end == start))
                if is_taken:
                    marks[-1] = marks[-1]._replace(end=end)
                operand = (start, end + bool(word["number"])) if word["number"] or is_short else None
                takes_number = bool(is_taken) and written in _OPERATORS
            elif not has_content(written):
                marks.append(Mark(start, end, Kind.SPELLING, ""))
            elif written in _PLAINER and text[start - 1 : start].isalpha() and text[end : end + 1].isalpha():
                marks.append(Mark(start, end, Kind.SPELLING, _PLAINER[written]))
            else:
                takes_number = not written.isalpha()
                if operand and operand[1] >= start and not written.istitle():
                    start = operand[0]
                    follows = marks and marks[-1].kind is Kind.KEPT and marks[-1].end > start
                marks.append(Mark(marks.pop().start if follows else start, end, Kind.KEPT))
                operand = None
        return marks

    def with_plain_spelling(self, mark: Mark, text: str) -> Mark:
        """A name without its accents tells the model more than a stand-in does, such as its bearer's gender."""
        name = text[mark.start : mark.end]
        if not _NAME.fullmatch(name):
            return mark
        plain = _CHARACTERS.sub(lambda c: unicodedata.normalize("NFD", c[0])[0] if self.lacks(c[0]) else c[0], name)
        is_known = not any(map(self.lacks, _CHARACTERS.findall(plain)))
        return mark._replace(kind=Kind.CHECKED, reads_as=plain) if is_known else mark

    def _rarity(self, word: str) -> tuple[int, int]:
        """How many tokens a word takes, and the highest of their ids: vocabularies list frequent pieces first."""
        ids = self._tokenizer.encode([word]).ids
        return len(ids), int(ids.max(initial=0))

    def _lacks(self, character: str) -> bool:
        """Also if it reads the character as another one with another meaning, as 10² becomes 102."""
        if character.isspace():
            return False
        ids = self._tokenizer.encode([character]).tolist()[0]
        if self._unknown in ids:
            return True
        is_symbol = unicodedata.category(character[0]) in ("No", "So", "Sk", "Lm") or character == "µ"
        is_folded = is_symbol and unicodedata.normalize("NFKC", character) != character
        if is_folded:
            return character not in self._tokenizer.decode([ids])[0]
        return not ids and bool(has_content(character))
