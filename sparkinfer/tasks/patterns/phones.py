"""Tells phone numbers from other digits, with no region to go by."""

import re

import phonenumbers
from phonenumbers import NumberParseException, PhoneNumber, ValidationResult

from sparkinfer.tasks.patterns.likelihood import Likelihood

_DIAL_ZERO = ("GB", "DE", "FR", "IN", "IT", "JP", "AU", "NL", "ID", "BR", "TR", "NG", "ZA", "KR", "AT", "SE", "AR")
"""Between them, these regions' ranges hold nearly every other region's that is dialled with a leading 0."""
_REGIONS_BY_GROUPING = {
    (10,): ("US",),
    (11,): ("US", "CN"),
    (3, 3, 4): ("US", "IT", "MX", "CO"),
    (1, 3, 3, 4): ("US",),
    (4, 3, 3): ("AU", "IN"),
    (3, 7): ("US", "IT", "CO"),
    (3, 2, 2, 2): ("ES",),
    (2, 3, 2, 2): ("ES", "PL"),
    (5, 5): ("IN",),
    (2, 4, 4): ("BR", "MX"),
    (2, 5, 4): ("BR",),
    (2, 1, 4, 4): ("BR",),
    (3, 4, 4): ("CN",),
    (1, 3, 3, 2, 2): ("RU", "TR"),
}
"""The national spellings without a leading 0, by the sizes of their groups of digits."""
_NORTH_AMERICAN = re.compile(r"(1[ .-]?)?(\(\d{3}\)[ -]?\d{3}[ .-]?|\d{3}[-/ ]\d{3}-|\d{3}\.\d{3}\.)\d{4}")
_DATE = re.compile(
    r"(?<![\d.-])(?<!\d{3}/)(\d\d?([-./])\d\d?\2(\d\d|(19|20)\d\d)|(19|20)\d\d([-./])\d\d?\6\d\d?)(?![\d.-])"
)
_SPACED_DATE = re.compile(r"[0-3]\d [0-3]\d (19|20)\d\d\b")
_OTHER_NUMBER = re.compile(r"(\d{5}|\d{3}-\d\d)-\d{4}|\d+\.\d+|(19|20)\d\d ?- ?(19|20)\d\d|.*\d\D+\d+ ?/.*")
"""A ZIP code, a social security number, a decimal, a span of years, or a slash that follows no area code."""


def phone_likelihood(value: str) -> Likelihood:
    value = re.sub(r" ?[a-z].*", "", value, flags=re.IGNORECASE)  # An extension.
    groups = re.findall(r"\d+", value)
    digits = "".join(groups)
    if value.count("(") != value.count(")"):
        return Likelihood.NO
    if "+" in value:
        return Likelihood.NO if re.fullmatch(r"\+\d+\.\d{,8}", value) else _international(digits, groups[0])
    if not 7 <= len(digits) <= 17 or _DATE.search(value) or _SPACED_DATE.match(value) or _OTHER_NUMBER.fullmatch(value):
        return Likelihood.NO
    if abroad := re.match("00|011", groups[0]):
        least = Likelihood.LIKELY if len(groups) > 2 else Likelihood.CERTAIN
        if len(digits) >= 11 and _international(digits[abroad.end() :], digits[abroad.end() :]) >= least:
            return Likelihood.LIKELY
    if _NORTH_AMERICAN.fullmatch(value):
        return Likelihood.CERTAIN if _is_valid(digits, "US") else Likelihood.LIKELY
    if any(_is_valid(digits, region) for region in _regions(value, groups)):
        return Likelihood.LIKELY
    return Likelihood.IF_NAMED if len(digits) <= 13 else Likelihood.NO


def _international(digits: str, first_group: str) -> Likelihood:
    number = _parse(f"+{digits}", None)
    if not number or not first_group.startswith(str(number.country_code)):
        return Likelihood.NO
    if phonenumbers.is_possible_number_with_reason(number) != ValidationResult.IS_POSSIBLE:
        return Likelihood.NO
    if phonenumbers.is_valid_number(number):
        return Likelihood.CERTAIN
    # A number of the right length may be in a range that opened after the library's release.
    return Likelihood.LIKELY if len(digits) >= 10 else Likelihood.IF_NAMED


def _regions(value: str, groups: list[str]) -> tuple[str, ...]:
    """Those that spell a national number in this way."""
    sizes = tuple(map(len, groups))
    if not groups[0].startswith("0") or sizes == (1, 3, 3, 2, 2):
        return _REGIONS_BY_GROUPING.get(sizes, ())
    if len(groups) == 1:
        return _DIAL_ZERO if 10 <= sizes[0] <= 12 and groups[0][1] != "0" else ()
    has_area_code = 2 <= sizes[0] <= 6 and groups[0][1] != "0" and 1 not in sizes[1:-1]
    separators = re.findall(r"\D+", value.lstrip("("))[1:]
    is_regular = len(set(separators)) <= 1 or "." not in value
    shortest = 9 if 4 in sizes or "." in value else 8  # Not 0900-1700, nor 08.30-17.00.
    return _DIAL_ZERO if has_area_code and is_regular and shortest <= sum(sizes) <= 13 else ()


def _is_valid(digits: str, region: str) -> bool:
    number = _parse(digits, region)
    return bool(number and phonenumbers.is_valid_number(number))


def _parse(digits: str, region: str | None) -> PhoneNumber | None:
    try:
        return phonenumbers.parse(digits, region)
    except NumberParseException:
        return None
