r"""How a program's messages write quotation marks and line breaks: \', \", '', \u2019 and \n."""

from collections.abc import Iterator

import regex

from sparkinfer.tasks.rich_text.marks import Kind, Mark
from sparkinfer.tasks.rich_text.vocabulary import Vocabulary

_WINDOWS_PATH = regex.compile(
    r"(?:\b[A-Za-z]:|(?<=(?:^|\s)[\"'(]?)(?:\\|\.\.?|~)|%\w{1,60}%|\bHK[A-Z_]{2,20})\\"
    r"(?:[^\s\\]++(?: [^\s\\]*+(?<![.!?:,])){0,3}\\++(?![\"']))*+\S*+"
)
_WORD_WITH_ESCAPE = regex.compile(r"(?<!\S)(?=\S*?(?:\\|''))\S++")
_QUOTE = regex.compile(r"""(?<!\\)\\['"]|(?<=\p{L})(?:''(?=\p{L})|\\[.!?]$)""")
_CODE_POINT = regex.compile(r"(?<!\\)\\u([\da-fA-F]{4})")
_BREAK = regex.compile(r"(?<!\\)(?:\\r\\n|\\[nrt])(?=(\p{Ll}*+))")
_is_path = regex.compile(r"\\(?![nrt]|u[\da-fA-F]{4})\w|\w\.[a-z]{1,4}\b").search
_is_mention = regex.compile(r"[\"'(]?(?:\\[nrt])++[\"').,]*+").fullmatch
r"""As in "End each line with \n."."""


def find_escapes(text: str, vocabulary: Vocabulary) -> Iterator[Mark]:
    if "\\" not in text and "''" not in text:
        return
    shown = _WINDOWS_PATH.sub(lambda path: " " * len(path[0]), text)
    for word in _WORD_WITH_ESCAPE.finditer(shown):
        for quote in _QUOTE.finditer(shown, *word.span()):
            yield Mark(*quote.span(), Kind.SPELLING, quote[0][-1])
        for code in _CODE_POINT.finditer(shown, *word.span()):
            if (character := chr(int(code[1], 16))).isalpha() or character in "'\"‘’“”":
                yield Mark(*code.span(), Kind.SPELLING, character)
        if not _is_mention(word[0]) or shown.endswith((". ", "! ", "? "), 0, word.start()):
            yield from _find_breaks(word, vocabulary)


def _find_breaks(word: regex.Match[str], vocabulary: Vocabulary) -> Iterator[Mark]:
    r"""Before a small letter, the vocabulary tells "not\nopen" from "docs\notes"."""
    may_be_path = _is_path(word[0])
    for found in _BREAK.finditer(word.string, *word.span()):
        if rest := found[1]:
            with_letter = found[0][-1] + rest
            if may_be_path or vocabulary.rarity(with_letter)[0] <= vocabulary.rarity(rest)[0]:
                continue
        yield Mark(*found.span(), Kind.BREAK)
