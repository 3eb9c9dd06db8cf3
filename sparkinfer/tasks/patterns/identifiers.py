"""Validates card numbers, IBANs, IP addresses and US social security numbers."""

import ipaddress
import re

from stdnum import iban, luhn
from stdnum.us import ssn

from sparkinfer.tasks.patterns.likelihood import Likelihood

_ISSUED_CARD = re.compile(
    r"4(\d{12}|\d{15}|\d{18})"  # Visa
    r"|(5[1-5]|2[2-7]|8[12]|97)\d{14}"  # Mastercard, Mir, RuPay, Troy
    r"|(3[47]\d\d|2131|1800)\d{11}"  # American Express, early JCB
    r"|3[0689]\d{12}"  # Diners Club
    r"|(3[05689]|5[0678]|6\d)\d{14,17}"  # JCB, Maestro, Discover, UnionPay
)


def card_likelihood(value: str) -> Likelihood:
    digits = re.sub(r"\D", "", value)
    if not (12 <= len(digits) <= 19 and digits.strip("0") and luhn.is_valid(digits)):
        return Likelihood.NO
    if not _ISSUED_CARD.fullmatch(digits):
        return Likelihood.IF_NAMED
    return Likelihood.LIKELY if re.search(r"\d{8}", value) else Likelihood.CERTAIN


def iban_likelihood(value: str) -> Likelihood:
    # A country's own check adds little to the IBAN's, and refuses a bank that is newer than the library.
    return Likelihood.CERTAIN if len(value) >= 15 and iban.is_valid(value, check_country=False) else Likelihood.NO


def ssn_likelihood(value: str) -> Likelihood:
    digits = re.sub(r"\D", "", value)
    if not ssn.is_valid(digits):
        return Likelihood.NO
    if digits == value:
        return Likelihood.IF_NAMED
    return Likelihood.CERTAIN if "-" in value else Likelihood.LIKELY


def ipv4_likelihood(value: str) -> Likelihood:
    if _is_ip(value):
        return Likelihood.LIKELY
    if not _is_ip(re.sub(r"\b0+(?=\d)", "", value)):
        return Likelihood.NO
    # With its numbers padded, an address looks like an amount. Those are mostly round: 10.000.000.000.
    return Likelihood.LIKELY if re.fullmatch(r"\d+(\.\d{3}){3}(?<!000)", value) else Likelihood.IF_NAMED


def ipv6_likelihood(value: str) -> Likelihood:
    groups = re.findall(r"\w+", value)
    if not (groups and _is_ip(value)):
        return Likelihood.NO
    is_fingerprint = len(groups) == 8 and all(len(group) == 2 for group in groups)
    # As in `items[1::2]` and `Face::add`.
    is_code = len(groups) < 3 and value != "::1" and not any(len(x) == 4 and not x.isalpha() for x in groups)
    return Likelihood.IF_NAMED if is_fingerprint or is_code else Likelihood.CERTAIN


def _is_ip(value: str) -> bool:
    try:
        ipaddress.ip_address(value)
    except ValueError:
        return False
    return True
