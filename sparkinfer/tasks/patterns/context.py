"""The words before a number that say what it is, or that it is something else. Each is matched backwards from it."""

import regex

CARD_WORDS = "card|cc|visa|mastercard|maestro|amex|karte|kreditkarte|carte|tarjeta"
SSN_WORDS = "ssn?|social(?:[ _]?security)?"
PHONE_WORDS = (
    r"(?:tele|cell)?phone|ph|t[eé]l|tlf|tfno|t[eé]l[eé](?:fono?|foon|phone|fone|móvel)|mobile?|móvil|mob|cell|gsm"
    r"|cell?ulare?|handy|fax|whatsapp|wa\.me|call|caller[ _]?id|dial|ring|text|reach|contact|hotline"
    r"|(?:my|his|her|y?our|their|new|home|work|office)[ _]?number|мой номер|телефон|тел|电话|手机|電話|전화|연락처"
)

_WORD_START = r"(?:(?<![\p{Latin}\p{Cyrillic}\p{N}]|</)|(?<=\p{Ll})(?=\p{Lu}))"
"""Also within camelCase. An XML tag that closes says nothing of what follows it."""
_NUMBER = "(?:numbers?|num|no|nr|n[°º]|nummer|numéro|número)"
_INLINE_TAG = r"</?(?:t[dh]|d[dt]|[abiu]|em|strong|span|label|code|font)(?: [^<>]{,200})?>"
_ANY_GAP = rf"(?:\s{{1,80}}+|[^\w\s]|_|{_INLINE_TAG}|</?(?:p|div|br ?/?)(?: [^<>]{{,200}})?>)"
_LABEL_BREAK = r"(?<=:\r?)[\r\n]|</t[dh]>\s{1,80}+<td(?: [^<>]{,200})?>"
_LABEL_GAP = rf"(?:[^\w\r\n.,;!?]|_|{_INLINE_TAG}|(?<=\b(?:no|nr|num|ref|ver|rev|v))\.|{_LABEL_BREAK})"
"""A word labels no number beyond the end of its clause or its line."""
_NOT_A_LABEL = rf"(?<!\b(?:{_NUMBER}|id|ref|reference|code|version))"
_ASIDE = (
    r"\b(?:for|on|of|with|about|in|to|from|re) (?:\p{L}{1,20} ){,2}\p{L}{1,20}"
    + _NOT_A_LABEL
    + r"(?:\)?:| [:=–-]| is:?| was:?)\s{,4}"
)
"""As in "the card on the invoice is": the number is the card's, not the invoice's."""


def _backwards(expression: str) -> regex.Pattern[str]:
    return regex.compile(expression, regex.V1 | regex.REVERSE)


def _phrase(words: str, gap: str, fillers: str) -> str:
    return rf"{_WORD_START}(?i:(?:{words})(?:{gap}{{,4}}(?:{_NUMBER}|is|was|are|value{fillers})){{,5}}{gap}{{,8}})"


def _naming(words: str, fillers: str = "") -> regex.Pattern[str]:
    return _backwards(_phrase(words, _ANY_GAP, fillers))


def _labelling(words: str, signs: str, fillers: str = "") -> regex.Pattern[str]:
    return _backwards(rf"{_phrase(words, _LABEL_GAP, fillers)}(?<!(?i:{_ASIDE}))|{signs}")


_OTHER_WORDS = (
    "orders?|invoices?|receipt|ref|reference|tracking|parcel|package|shipment|awb|ticket|case|booking|confirmation"
    "|transaction|serial|part|item|product|model|sku|isbn|ean|upc|gtin|barcode|imei|po|id|code|batch|build|version"
    "|timestamp|total|amount|price|usd|eur|gbp|bytes|size|length|bestellung|rechnung|(?:bestell|rechnungs)nummer"
    "|commande|facture|pedido|factura"
)
_OTHER_SIGNS = r'#|\p{Lu}{2}-|HTTP/\d(?:\.\d)?" (?:\d{3} )?'
"""The last is a web server's log, where a status and a size follow."""
_ACCOUNT_WORDS = f"(?:customer|client|member|membership|policy|account|employee|kunden)[ _-]?{_NUMBER}"
_FROM_AND_TO = r"|to|from|\d{1,5}(?:\.\d{1,5}){1,3}"

NEVER = _backwards("(?!)")
CARD = _backwards(rf"{_phrase(CARD_WORDS, _ANY_GAP, '')}|{_WORD_START}(?i:{CARD_WORDS})\b[^\d.\n]{{,60}}")
"""Few other numbers pass a card's checks, so its word may stand anywhere earlier in the sentence."""
SSN = _naming(SSN_WORDS)
PHONE = _naming(PHONE_WORDS, r"|me|us|him|her|them|back|on|at|[\d ()+-]{7,20},? (?:or|ou|oder|o|или)")
IP = _naming("ip|ipv4|ipv6", f"|address|updated{_FROM_AND_TO}")
OTHER_NUMBER = _labelling(_OTHER_WORDS, _OTHER_SIGNS)
OTHER_NUMBER_OR_ACCOUNT = _labelling(f"{_OTHER_WORDS}|{_ACCOUNT_WORDS}", _OTHER_SIGNS)
"""Not for cards: a card's number is often called an account number."""
VERSION_OR_PRICE = _labelling(
    "versions?|ver|v|release|build|firmware|driver|patch|revision|rev|section|clause|chapter|updated?"
    "|(?:up|down)graded?|kernel|chrome|safari|edge?|opr|eur",
    "[=<>~]=",
    _FROM_AND_TO,
)
