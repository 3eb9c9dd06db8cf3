"""Finds the values in a text. Every expression is bounded or anchored, so time is linear in the text's length."""

import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import regex

from sparkinfer.tasks.patterns import identifiers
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


def _after(words: str, fillers: str = "", signs: str = "(?!)") -> regex.Pattern[str]:
    """Matches backwards from a value."""
    filler = rf"(?:numbers?|num|no|nr|nummer|numéro|número|is|was|are{fillers})"
    return _compile(rf"(?r)(?<!{LETTER})(?i:(?:{words})(?:[\W_]{{1,4}}{filler}){{,4}})[\W_]{{,5}}|{signs}")


_HEX = r"[\da-fA-F]"
_IPV4 = r"\d{1,3}(?:\.\d{1,3}){3}"
_WRAP = r"[ \t]{,2}\r?\n[ \t>]{,12}"
_GAP = rf"(?:{_WRAP}| ?- ?|  ?|\.)"
_PHONE_GAP = rf"(?:\)?(?:{_WRAP}| ?[-/] ?|  ?|\.)\(?|[()])"
_EXTENSION = r"(?:,? ?(?i:x|ext\.?|extension) ?\d{1,6}(?![\w.+-]{,64}@))?"
_THOUSANDS = r"(?:,(?=\d{3}(?!\d|[-. ]\d))| (?=\d{3} \d{3} \d{3}(?!\d)))"
# A number is not the start or the end of a longer one, of a code such as AB-123, or of an amount.
_OPEN = rf"(?<!{LETTER}|\p{{Sc}}|\d[-.]|\d\d/(?=\d\d?/\d)|(?<!\d)\d{{1,3}}{_THOUSANDS})"
_CLOSE = rf"(?!{LETTER}|[-.]\d|[:,]\d\d?(?!\w|[-. ]\d)| ?(?:%(?!\w)|\p{{Sc}}(?! ?\d)))"
_NOT_IN_FOURS = r"(?!(?:\d{4}[ -]){3}\d{4}(?!\d)|(?<=\d{4} )\d{4} \d{4}(?!\d))"
"""Long account and tracking numbers are written in fours, and parts of them would pass for phone numbers."""
_NUMBER_END = _compile(rf"\d{_CLOSE}")
_OTHER_NUMBER = _after(
    "orders?|invoices?|receipt|ref|reference|tracking|parcel|package|shipment|ticket|case|booking|confirmation"
    "|transaction|serial|part|item|product|model|sku|isbn|ean|upc|gtin|barcode|imei|po|id|code|batch|build|version"
    "|timestamp|total|amount|price|usd|eur|gbp|bestellung|bestellnummer|rechnung|commande|facture|pedido|factura",
    signs=r"#|\p{Lu}{2}-",
)
_VERSION_OR_PRICE = _after(
    r"versions?|ver|v|release|build|firmware|driver|patch|revision|rev|section|clause|chapter|up(?:grade|date)d?"
    "|kernel|chrome|safari|edge?|opr|eur",
    "|to|from",
    "[=<>~]=",
)
_IP_NAMED = _after("ip|ipv4|ipv6", "|address")
_NEVER = _compile("(?!)")

# Where two read the same characters, the earlier one wins.
_PATTERNS = [
    _Pattern(
        "IBAN",
        _compile(rf"(?<!{LETTER})[a-zA-Z]{{2}} ?\d\d(?:{_GAP}?[a-zA-Z\d]){{11,30}}"),
        _compile(rf"[a-zA-Z\d](?!{LETTER})"),
        identifiers.iban_likelihood,
        _NEVER,
        _NEVER,
    ),
    _Pattern(
        "IP",
        _compile(rf"(?<!{LETTER})(?=(?:::)?{_HEX})(?:{_HEX}{{,4}}:){{2,8}}(?:{_IPV4}|{_HEX}{{,4}})"),
        _compile(rf"(?:{_HEX}|(?<=:):)(?!{LETTER})"),
        identifiers.ipv6_likelihood,
        _IP_NAMED,
        _NEVER,
    ),
    _Pattern(
        "IP",
        _compile(rf"(?<!{LETTER}|\p{{Sc}}|\d\.){_IPV4}"),
        _compile(rf"\d(?!{LETTER}|\.\d|,\d\d(?![\w.:-]| \d)| ?\p{{Sc}}(?! ?\d))"),
        identifiers.ipv4_likelihood,
        _IP_NAMED,
        _VERSION_OR_PRICE,
    ),
    _Pattern(
        "CARD",
        _compile(rf"{_OPEN}(?<!\+)(?:\d{{12,19}}|\d{{4}}(?:{_GAP}\d{{3,6}}){{2,4}}(?:{_GAP}\d\d?)?)"),
        _NUMBER_END,
        identifiers.card_likelihood,
        _after("card|cc|visa|mastercard|maestro|amex|karte|kreditkarte|carte|tarjeta"),
        _OTHER_NUMBER,
    ),
    _Pattern(
        "SSN",
        _compile(rf"{_OPEN}(?<!\+)\d{{3}}(?:\d{{6}}|{_GAP}\d\d{_GAP}\d{{4}})"),
        _NUMBER_END,
        identifiers.ssn_likelihood,
        _after(r"ssn?|social(?: security)?"),
        _OTHER_NUMBER,
    ),
    _Pattern(
        "PHONE",
        _compile(
            rf"(?:\(?\+ ?\(?|\(|{_OPEN}{_NOT_IN_FOURS})(?!(?:\d\D){{3}})(?:\d{_PHONE_GAP}?){{6,17}}\d{_EXTENSION}"
        ),
        _NUMBER_END,
        phone_likelihood,
        _after(
            r"(?:tele|cell)?phone|ph|t[eé]l|t[eé]l[eé](?:fono?|phone|fone)|mobile?|móvil|mob|cell|handy|fax|whatsapp"
            r"|call|dial|ring|text|reach|contact|hotline|телефон|тел|电话|手机|電話",
            "|me|us|him|her|them|back|on|at",
        ),
        _OTHER_NUMBER,
    ),
]
_DOMAIN = _compile(rf"@(?!\dx\.)(?:(?:{LETTER}|[-_])++\.)+(?:(?i:xn)--[a-zA-Z\d-]++|(?!\d){LETTER}{{2,}}+)")
_MAILBOX = _compile(rf"(?r){LETTER}(?:{LETTER}|[_%+&'’-]|(?<!\.)\.)*|\"[^\"@\n]{{1,64}}\"")
_LOOKALIKE = regex.compile(r"[[\p{Nd}\p{Zs}\p{Pd}\u2212\uff01-\uff5e]--[\x00-\x7f\u2014]]", regex.V1)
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
    if character.isspace():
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
            yield from (Found(start, end, pattern.label) for end in ends if likelihoods[end] == best)


@lru_cache(maxsize=4096)
def _likelihood(judge: Callable[[str], Likelihood], value: str) -> Likelihood:
    # A value may be wrapped once. More lines than that are a column of numbers.
    return Likelihood.NO if value.count("\n") > 1 else judge(" ".join(value.replace(">", " ").split()))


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
