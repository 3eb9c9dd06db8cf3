"""Made-up personal data in its usual spellings, and numbers that only look like it. Each maker takes a `Random`."""

import ipaddress
import re
import string

import phonenumbers
from phonenumbers import PhoneNumberFormat, PhoneNumberType
from stdnum import iban, luhn, numdb
from stdnum.us import ssn as us_ssn

NATIONAL_REGIONS = "US US US CA GB GB DE FR ES IT NL BE CH AT SE IE AU NZ IN JP CN KR BR MX RU TR ZA NG ID PH".split()  # noqa: SIM905
_ALL_REGIONS = sorted(phonenumbers.SUPPORTED_REGIONS)
_ISSUERS = [("4", 16), ("4", 16), ("4", 13), ("51", 16), ("55", 16), ("2221", 16), ("34", 15), ("37", 15)]
_ISSUERS += [("6011", 16), ("65", 16), ("35", 16), ("36", 14), ("62", 19)]
_IBAN_COUNTRIES = "DE GB FR ES IT NL BE CH AT PL SE NO DK FI IE PT GR TR SA AE MT BR LU".split()  # noqa: SIM905


def digits(random, count):
    return "".join(random.choices(string.digits, k=count))


def email(random):
    first = random.choice(["anna", "J", "jean-luc", "o'neil", "María", "wei_li", "info", "x2"])
    rest = random.choice(["", ".smith", "+orders", digits(random, 3), ".van.der.berg", "_1984"])
    domain = random.choice(["example.com", "mail.example.co.uk", "my-firm.io", "bücher.de", "163.com", "a.museum"])
    return random.choice([str, str, str.upper])(f"{first}{rest}@{domain}")


def _number(random, region):
    """The library's example for the region, with other last digits."""
    kinds = random.sample([PhoneNumberType.MOBILE, PhoneNumberType.FIXED_LINE], 2)
    example = next(filter(None, (phonenumbers.example_number_for_type(region, kind) for kind in kinds)))
    start = phonenumbers.format_number(example, PhoneNumberFormat.E164)[:-4]
    number = phonenumbers.parse(start + digits(random, 4))
    return number if phonenumbers.is_valid_number(number) else example


def international_phone(random):
    number = _number(random, random.choice(random.choice([NATIONAL_REGIONS, _ALL_REGIONS])))
    spaced = phonenumbers.format_number(number, PhoneNumberFormat.INTERNATIONAL)
    code, rest = spaced.split(" ", 1)
    spellings = [spaced, spaced, re.sub("[ -]", "", spaced), spaced.replace(" ", "-"), f"({code}) {rest}"]
    if number.country_code in (31, 33, 41, 44, 49):
        spellings += [f"{code} (0){rest}", f"00{spaced[1:]}", spaced.replace(" ", ".")]
    return random.choice(spellings)


def national_phone(random):
    number = _number(random, random.choice(NATIONAL_REGIONS))
    usual = phonenumbers.format_number(number, PhoneNumberFormat.NATIONAL)
    groups = re.findall(r"\d+", usual)
    spellings = [usual, usual, " ".join(groups), "-".join(groups)]
    if number.country_code == 1:
        spellings += [".".join(groups), "".join(groups), "1-" + "-".join(groups), f"{usual} x{digits(random, 3)}"]
    if number.country_code == 33:
        spellings.append(".".join(groups))
    return random.choice(spellings)


def card(random):
    prefix, length = random.choice(_ISSUERS)
    number = prefix + digits(random, length - len(prefix) - 1)
    number += luhn.calc_check_digit(number)
    groups = [number[:4], number[4:10], number[10:]] if length in (14, 15) else re.findall(".{1,4}", number)
    return random.choice(["", " ", "-"]).join(groups)


def bank_account(random):
    country = random.choice(_IBAN_COUNTRIES)
    alphabets = {"n": string.digits, "a": string.ascii_uppercase, "c": string.digits * 5 + string.ascii_uppercase}
    fields = re.findall(r"(\d+)!(.)", numdb.get("iban").info(country)[0][1]["bban"])
    account = "".join("".join(random.choices(alphabets[kind], k=int(size))) for size, kind in fields)
    number = country + iban.calc_check_digits(f"{country}00{account}") + account
    return random.choice([str, str, str.lower])(iban.format(number, random.choice(["", " ", " ", "-"])))


def ipv4(random):
    return str(ipaddress.IPv4Address(random.getrandbits(32)))


def ipv6(random):
    groups = [
        random.choice([0x2001, 0x2A02, 0xFE80]),
        *(random.getrandbits(random.choice([0, 8, 16])) for _ in range(7)),
    ]
    address = ipaddress.IPv6Address(":".join(f"{group:x}" for group in groups))
    return random.choice([str(address), str(address).upper(), address.exploded, f"::ffff:{ipv4(random)}"])


def ssn(random):
    while not us_ssn.is_valid(number := digits(random, 9)):
        pass
    return us_ssn.format(number).replace("-", random.choice("-- "))


VALUES = {
    "e-mail addresses": ("EMAIL", email),
    "international phones": ("PHONE", international_phone),
    "national phones": ("PHONE", national_phone),
    "cards": ("CARD", card),
    "IBANs": ("IBAN", bank_account),
    "IPv4": ("IP", ipv4),
    "IPv6": ("IP", ipv6),
    "SSNs": ("SSN", ssn),
}
SURROUNDINGS = ["{}", "It is {}.", "Use {}, please", "({})", "<{}>", '"{}"', "key:{};b", "Mine:\n{}\nYours?", "**{}**"]
SURROUNDINGS += ["is it {}?", "x\t{}\ty", "[{}]", "to={}&y", "请用{}谢谢", "Since 2019, {} has worked 24 hours a day"]
"""None of them names the value."""
SEPARATORS = [" ", ", ", ",", "\n", "; ", " / ", " or ", "|"]


def alone(random, label, make):
    """A text, and what it should become."""
    around = random.choice(SURROUNDINGS)
    return around.format(make(random)), around.format(f"[{label}]")


def beside_another(random, label, make):
    other_label, make_other = random.choice(list(VALUES.values()))
    pair = random.sample([(make(random), f"[{label}]"), (make_other(random), f"[{other_label}]")], 2)
    return tuple(map(random.choice(SEPARATORS).join, zip(*pair, strict=True)))


def _date(random):
    year, month, day = random.randint(1950, 2030), random.randint(1, 12), random.randint(1, 28)
    spellings = ["{0}-{1:02}-{2:02}", "{1:02}/{2:02}/{0}", "{2:02}.{1:02}.{0}", "{2:02}-{1:02}-{0}", "{0}{1:02}{2:02}"]
    time = random.choice(["", "", f" {random.randint(0, 23):02}:{random.randint(0, 59):02}:07", " 09.30"])
    return f"on {random.choice(spellings).format(year, month, day)}{time}"


def _price(random):
    amount = f"{random.uniform(0, 10 ** random.randint(2, 11)):,.{random.choice([0, 2])}f}"
    european = amount.translate(str.maketrans(",.", random.choice([".,", " ,"])))
    return random.choice([f"${amount}", amount, f"{european} €", f"EUR {european}", f"+{amount}", european])


def _order(random):
    number = random.choice([digits(random, random.randint(5, 18)), "-".join(digits(random, n) for n in (3, 7, 7))])
    return random.choice(["order ", "Order no. ", "#", "invoice number: ", "ORD-", "tracking ID ", "ref. "]) + number


def _version(random):
    parts = [str(random.randint(0, 30)) for _ in range(4)]
    named = random.choice(["version ", "v", "build ", "upgraded to ", "Chrome/"]) + ".".join(parts)
    return random.choice([named, ".".join(parts[:3]), f"10.0.{digits(random, 5)}.{digits(random, 4)}"])


LOOKALIKES = {"dates": _date, "prices": _price, "order numbers": _order, "versions": _version}
