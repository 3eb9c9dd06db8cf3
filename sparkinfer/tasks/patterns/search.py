"""Finds the values in a text. Every expression is bounded or anchored, so time is linear in the text's length."""

import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import regex

from sparkinfer.tasks.patterns import context, identifiers
from sparkinfer.tasks.patterns.likelihood import Likelihood
from sparkinfer.tasks.patterns.phones import phone_likelihood
from sparkinfer.tasks.words import LETTER

LABELS = ("EMAIL", "PHONE", "CARD", "IBAN", "IP", "SSN")


class Found(NamedTuple):
    start: int
    end: int
    label: str


class _Pattern(NamedTuple):
    label: str
    longest: regex.Pattern[str]
    """The most that a value can span from where it starts."""
    ending: regex.Pattern[str]
    """The places within that span at which a value can end."""
    likelihood: Callable[[str], Likelihood]
    named: regex.Pattern[str]
    """The words before a value that say what it is."""
    disowned: regex.Pattern[str]
    """Those that say it is something else."""


def _compile(expression: str) -> regex.Pattern[str]:
    return regex.compile(expression, regex.V1)


_HEX = r"[\da-fA-F]"
_IPV4 = r"\d{1,3}(?:\.\d{1,3}){3}"
WRAP = r"[ \t]{,2}\r?\n[ \t>]{,12}"
_GAP = rf"(?:(?: ?-)?{WRAP}| ?- ?|  ?|\.)"
_CARD_GAP = rf"(?:{_GAP}|[/_])"
_PHONE_GAP = rf"(?:\)?(?:(?: ?-)?{WRAP}| ?[-/] ?|  ?|\.)\(?|[()])"
_EXTENSION = r"(?:,? ?(?i:x|ext\.?|extension) ?\d{1,6}(?![\w.+-]{,64}@))?"
_THOUSANDS = r"(?:,(?=\d{3}(?!\d|[-. ]\d))| (?=\d{3} \d{3} \d{3}(?!\d)))"
_CODE = r"[\p{Latin}\p{N}]"
"""What codes are made of. Korean, Arabic and others write their own words against a number."""
_CLOSE = rf"(?!{_CODE}|[-.]\d|[:,]\d\d?(?!\w|[-. ]\d)| ?(?:%(?![\w'])|\p{{Sc}}(?! ?\d)))"
_NOT_IN_FOURS = r"(?!(?:\d{4}[ -]){3}\d{4}(?!\d)|(?<=\d{4} )\d{4} \d{4}(?!\d))"
"""Long account and tracking numbers are written in fours, and parts of them would pass for phone numbers."""
_NUMBER_END = _compile(rf"\d{_CLOSE}")
_PORT = r"(?:\d{4,5}|2[125]|53|80|123|443)(?!\.?\d)"
"""tcpdump writes it after a dot."""
_POSTCODE = _compile(r"(?<=\n[ \t>]{,12}\d{5}) \p{Lu}\p{Ll}")


def _open(words: str) -> str:
    """A number is not the end of a longer one, of a code or of an amount. It may touch a word that names it."""
    other = rf"{_CODE}|\p{{Sc}}|\d[-.]|\d\d/(?=\d\d?/\d)|(?<!\d)\d{{1,3}}{_THOUSANDS}"
    return rf"(?=\d)(?:(?<!{other})|(?<=\b(?i:{words})))"


# Where two read the same characters, the earlier one wins.
_PATTERNS = [
    _Pattern(
        "IBAN",
        _compile(rf"(?:(?<!{_CODE})|(?<=(?i:iban)))[a-zA-Z]{{2}} ?\d\d(?:{_GAP}?[a-zA-Z\d]){{11,30}}"),
        _compile(rf"[a-zA-Z\d](?!{_CODE})"),
        identifiers.iban_likelihood,
        context.NEVER,
        context.NEVER,
    ),
    _Pattern(
        "IP",
        _compile(rf"(?<!{_CODE})(?=(?:::)?{_HEX})(?:{_HEX}{{,4}}:){{2,8}}(?:{_IPV4}|{_HEX}{{,4}})"),
        _compile(rf"(?:{_HEX}|(?<=:):)(?!{_CODE})"),
        identifiers.ipv6_likelihood,
        context.IP,
        context.NEVER,
    ),
    _Pattern(
        "IP",
        _compile(rf"(?<!{_CODE}|\p{{Sc}}|\d\.){_IPV4}"),
        _compile(rf"\d(?!{_CODE}|\.(?!{_PORT})\d|,\d\d(?![\w.:-]| \d)| ?\p{{Sc}}(?! ?\d))"),
        identifiers.ipv4_likelihood,
        context.IP,
        context.VERSION_OR_PRICE,
    ),
    _Pattern(
        "CARD",
        _compile(
            rf"{_open(context.CARD_WORDS)}(?<!\+)(?:\d{{13,19}}"
            rf"|(?:\d{{4}}){{1,3}}(?:{_CARD_GAP}(?:\d{{12}}|\d{{8}}|\d{{3,6}})){{1,4}}(?:{_GAP}\d\d?)?|\d{{12}})"
        ),
        _NUMBER_END,
        identifiers.card_likelihood,
        context.CARD,
        context.OTHER_NUMBER,
    ),
    _Pattern(
        "SSN",
        _compile(rf"{_open(context.SSN_WORDS)}(?<!\+)\d{{3}}(?:\d{{6}}|{_GAP}\d\d{_GAP}\d{{4}})"),
        _NUMBER_END,
        identifiers.ssn_likelihood,
        context.SSN,
        context.OTHER_NUMBER,
    ),
    _Pattern(
        "PHONE",
        _compile(
            rf"(?:\(?\+ ?\(?|\(|{_open(context.PHONE_WORDS)}{_NOT_IN_FOURS})"
            rf"(?!(?:\d\D){{3}})(?:\d{_PHONE_GAP}?){{6,17}}\d{_EXTENSION}"
        ),
        _NUMBER_END,
        phone_likelihood,
        context.PHONE,
        context.OTHER_NUMBER_OR_ACCOUNT,
    ),
]
_INVISIBLE = "\u200b\u200c\u200d\u2060\ufeff\xad"
_IN_AN_ADDRESS = rf"(?<={LETTER})-{WRAP}|{LETTER}|[-_{_INVISIBLE}]"
_LABELS_OF_A_DOMAIN = rf"(?:(?:{_IN_AN_ADDRESS})++\.)+"
_DOMAIN = _compile(
    rf"@(?!\dx\.)(?:{WRAP})?(?:"
    # The next sentence may follow with no space, and so may a Korean particle.
    rf"{_LABELS_OF_A_DOMAIN}?(?:(?:com|org|net|edu|gov|[a-z]{{2}})(?=\.\p{{Lu}}\p{{Ll}})|[a-z]{{2,}}+(?=\p{{Hangul}}))"
    rf"|{_LABELS_OF_A_DOMAIN}(?:(?i:xn)--[a-zA-Z\d-]++|(?!\d){LETTER}{{2,}}+))"
)
_MAILBOX = _compile(rf"(?r)(?!\p{{M}}){LETTER}(?:{_IN_AN_ADDRESS}|[%+&'’]|(?<!\.)\.)*|\"[^\"@\n]{{1,64}}\"")
_LOOKALIKE = _compile(
    rf"[[\p{{Nd}}\p{{Zs}}\p{{Pd}}\u2212\uff01-\uff5e]--[\x00-\x7f\u2014]]|[{_INVISIBLE}](?<=\d[- .]?.)(?=[- .]?\d)"
)
_may_have_numbers = regex.compile(r"\d|::").search


def find_values(text: str) -> list[Found]:
    """Only e-mail addresses may overlap other values. They come last."""
    text = _LOOKALIKE.sub(lambda found: _in_ascii(found[0]), text)
    numbers = [x for pattern in _PATTERNS for x in _readings(pattern, text)] if _may_have_numbers(text) else []
    return [*_widest_cover(numbers), *_emails(text)]


@lru_cache(maxsize=1024)
def _in_ascii(character: str) -> str:
    """One character for one, so that offsets hold."""
    if character.isdecimal():
        return str(int(character))
    if character.isspace() or character in _INVISIBLE:
        return " "
    return unicodedata.normalize("NFKC", character) if "\uff01" <= character <= "\uff5e" else "-"


def _emails(text: str) -> Iterator[Found]:
    for domain in _DOMAIN.finditer(text):
        if mailbox := _MAILBOX.match(text, 0, domain.start()):
            yield Found(mailbox.start(), domain.end(), "EMAIL")


def _readings(pattern: _Pattern, text: str) -> Iterator[Found]:
    """Every stretch that could be a value. In a row of numbers, they overlap."""
    spans = [found.span() for found in pattern.longest.finditer(text, overlapped=True)]
    endings = [found.end() for found in pattern.ending.finditer(text)] if spans else []
    for start, limit in spans:
        ends = endings[bisect_right(endings, start) : bisect_right(endings, limit)]
        likelihoods = {end: _likelihood(pattern.likelihood, text[start:end]) for end in ends}
        best = max(likelihoods.values(), default=Likelihood.NO)
        if _is_accepted(best, pattern, text, start):
            first, *others = (end for end in ends if likelihoods[end] == best)
            # A number that is whole on its line does not go on into the address below it.
            others = [end for end in others if not _POSTCODE.match(text, end)]
            yield from (Found(start, end, pattern.label) for end in (first, *others))


@lru_cache(maxsize=4096)
def _likelihood(judge: Callable[[str], Likelihood], value: str) -> Likelihood:
    # A value may be wrapped once. More lines than that are a column of numbers.
    if value.count("\n") > 1:
        return Likelihood.NO
    return judge(" ".join(value.replace(">", " ").split()).replace(" -", "-").replace("- ", "-"))


def _is_accepted(likelihood: Likelihood, pattern: _Pattern, text: str, start: int) -> bool:
    if likelihood in (Likelihood.NO, Likelihood.CERTAIN):
        return likelihood == Likelihood.CERTAIN
    if pattern.named.match(text, 0, start):
        return True
    return likelihood == Likelihood.LIKELY and not pattern.disowned.match(text, 0, start)


def _widest_cover(readings: list[Found]) -> list[Found]:
    """Those that leave the fewest characters unmasked without overlapping: weighted interval scheduling."""
    readings = sorted(readings, key=lambda found: found.end)
    ends = [found.end for found in readings]
    before = [bisect_right(ends, found.start) for found in readings]
    covered = [0]
    for found, count in zip(readings, before, strict=True):
        covered.append(max(covered[-1], covered[count] + found.end - found.start))
    chosen, count = [], len(readings)
    while count:
        if covered[count] > covered[count - 1]:
            chosen.append(readings[count - 1])
            count = before[count - 1]
        else:
            count -= 1
    return chosen[::-1]
