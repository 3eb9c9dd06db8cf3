"""The word or two of a cell, a button or a signature. Given so little, a model may invent the rest."""

import re

import regex

from sparkinfer.tasks.line_wraps import opens_sentence
from sparkinfer.tasks.rich_text.marks import has_letter
from sparkinfer.tasks.rich_text.turns import Translated, Turns
from sparkinfer.tasks.salutations import is_sign_off

_ITEM_OR_SIZE = r"[A-Za-z]\.?|[IVX]{2,4}\."
_UNIT = r"(?:[kKMGT]i?[Bb](?:ps)?|[kMG]?(?:Hz|Wh?)|[kcmn]?[mgs]|m[lLV]|mAh?|[hlLVA]|min|px|pt|r?em|lbs?|oz|ft|dpi|dB)"
_QUANTITY = rf"[-+~]?\d[\d.,/–x -]*+(?:{_UNIT}(?:/{_UNIT})?|(?<=\d)[dkwyKM]|(?<=x))"
is_untranslatable = re.compile(rf"{_ITEM_OR_SIZE}|(?:{_QUANTITY} ?){{1,4}}").fullmatch

_NAME = regex.compile(r"\p{Ll}++|(?:\p{Lu}[\p{L}\p{M}'’-]*+ |\p{Lu}\. ){0,3}(?:\p{Lu}\.|\p{Lu}[\p{L}\p{M}'’-]*+)")
_names_group = re.compile(r"\b(?:team|support|service|department|staff|management)\b", re.IGNORECASE).search

_FRAGMENT = re.compile(r"\S++(?: \S++)?(?<![.!?。！？])")
_ENDINGS = ".!"
_has_digit = re.compile(r"\d").search

_ACCESS_KEY = regex.compile(
    r"(?:(?:[^\s&]++ ){1,4}(?=\p{Lu}|&\p{Lu}|.*(?:\.\.\.|[…:])$))?(?:\p{Lu}\p{Ll}*+(?=&\p{Ll}{2}))?"
    r"&(\p{L})[^&;]{0,40}+(?<![^.]\.|[!?])"
)
"""Not in R&D, or in "fish &chips", which only lacks a space."""


def is_signature(previous: str, line: str) -> bool:
    """Whether the line is a name alone under a sign-off. Bill, Will and Rose are words too."""
    is_name = is_sign_off(previous) and _NAME.fullmatch(line)
    return bool(is_name) and not opens_sentence(line.split()[0]) and not _names_group(line)


def translate_fragment(text: str) -> Turns[tuple[Translated, bool]]:
    """A fragment that gets only inventions is kept. Also gives whether the first translation was one."""
    (output,) = yield [text]
    if not _FRAGMENT.fullmatch(text) or not _is_invented(text, output.text):
        return output, False
    words = text.rstrip(":,")
    for output in (yield [words + ending for ending in _ENDINGS]):
        translation = output.text.rstrip(f"{_ENDINGS}。！ \xa0")
        if not output.is_cut and not _is_invented(words, translation):
            return Translated(translation + text[len(words) :], False), True
    return Translated(text, False), True


def _is_invented(source: str, translation: str) -> bool:
    has_new_digits = _has_digit(translation) and not _has_digit(source)
    longest = 3 * len(source.encode()) + 12  # In bytes, since a Chinese character says as much as a word.
    return len(translation) > longest or bool(has_new_digits) or not has_letter(translation)


def without_access_key(label: str) -> tuple[str, str]:
    """A menu's "&Save as..." or "E&xit" as it reads, and the letter of its key, if it has one."""
    found = _ACCESS_KEY.fullmatch(label)
    return (label.replace("&", ""), found[1]) if found else (label, "")


def with_access_key(translation: str, key: str) -> str:
    """On the same letter if the translation has it, and else on its first."""
    letter = key and (re.search(key, translation, re.IGNORECASE) or has_letter(translation))
    return f"{translation[: letter.start()]}&{translation[letter.start() :]}" if letter else translation
