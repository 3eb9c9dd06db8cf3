"""The spans that no model may change: links, addresses, paths, placeholders, identifiers and emoji."""

import re
from collections.abc import Iterator
from functools import cache

import regex
from linkify_it import LinkifyIt
from linkify_it.tlds import TLDS

from sparkinfer.tasks.rich_text.marks import WORD_CHARACTER, Kind, Mark

_NAME = rf"(?:{WORD_CHARACTER}|[_~$%@+*=#&-]|\.(?=[\w*./\\]))"
"""A character of a file's name. A full stop at its end is the sentence's."""
_FIRST = rf"(?<!{WORD_CHARACTER}|[_~$%@+*=#&./\\-])"
_EXTENSION = (
    "bak|bat|bin|cfg|conf|cpp|cs|css|csv|dat|db|dll|dmg|docx?|env|exe|gif|go|gz|html?|ini|ipynb|jar|java|jpe?g|js|"
    "jsonl?|jsx|lock|log|md|mov|mp[34]|msi|parquet|pdf|pem|php|png|pptx?|py|rb|rs|rst|sh|sql|svg|tar|tmp|toml|tsv|"
    "tsx?|txt|wav|whl|xlsx?|xml|ya?ml|zip"
)

_PLACEHOLDERS = [
    r"[$#%]?(?P<braces>\{(?:[^{}\n]{1,200}+|\{(?:[^{}\n]{1,200}+|\{[^{}\n]{0,200}+\}){0,9}+\}){0,19}+\})",
    r"%[A-Za-z_]\w{1,60}+%(?!\w)",
    r"(?<!\d)%(?:\d\$|\(\w{1,60}\))?[-+0#]?\d{0,3}(?:\.\d{1,2})?l{0,2}[sdifuxXeEgrc@]|%%|(?<!\w)%\d\b(?![.,]\d)",
    r"\$\$[^$]{1,2000}+\$\$|\$(?=[^\s\d])(?=[^$\n]{0,200}?[\^_\\=])[^$\n]{1,200}+(?<!\s)\$(?![\w{])",  # TeX
    r"\$[A-Za-z_]\w*+|\$\(\w{1,60}\)",
    r"\[\[[^\[\]\n]{1,200}+\]\]|\[[!^]?[A-Z][A-Z\d_ ]{1,40}+\]|\[\^[\w-]{1,40}\]|\*\|\w{1,60}\|\*",
    r"\[/?(?:[biu]|url|quote|img|color|size)(?:=[^\]\n]{1,500})?\]",
    r"&lt;/?\w{1,40}/?&gt;|>>\w{1,20}<<|<\|\w{1,40}\|>",
    r"(?<![\w:]):[a-z][a-z\d_+-]{1,40}+:?",
]
_PATHS = [
    # A folder's name may hold spaces if a backslash follows it.
    rf"{_FIRST}(?:[A-Za-z]:|\\|%\w{{1,60}}%|HK[A-Z_]{{2,20}})\\(?:{_NAME}++(?: [(]?{_NAME}++[)]?){{0,3}}\\++)*+"
    rf"(?:{_NAME}++(?: {_NAME}++){{1,2}}(?<=\.[a-z]{{2,4}})|(?=\p{{Lu}}){_NAME}++(?: (?=\p{{Lu}}\p{{Ll}}){_NAME}++)?"
    rf"|{_NAME}*+)",
    rf"{_FIRST}(?<!\p{{Sc}}|\))(?:~|\.\.?|[A-Z]:|localhost:\d++|\$\w++)?/(?=[\p{{L}}._~$]){_NAME}++(?:/{_NAME}*+)*+",
    rf"{_FIRST}(?=[a-z._]){_NAME}++/(?:(?:{_NAME}++/)++{_NAME}*+|(?![\w(]))",
    rf"{_FIRST}(?:{_NAME}++/)*+{_NAME}++(?<=\.(?:{_EXTENSION}))",
    r"(?<![\w+.-])[a-z][a-z\d+.:-]{1,20}://[^\s<>\"]*[^\s<>\".,;:!?)\]']",
]
_IDENTIFIERS = [
    # snake_case, KEY=value, a\b, 2*3, user@host, @mention, #hashtag, --flag, call()
    rf"{_FIRST}(?={_NAME}{{0,80}}?(?:\w[_=@]\w|\b\w\*\w|\d\*\w|(?<!\\)_[A-Za-z]|\\[^\W_]))(?:{_NAME}|[/\\]|:(?=\w))++",
    rf"{_FIRST}(?:[@#]|--)(?=\p{{L}}){_NAME}++",
    rf"{_FIRST}[A-Za-z_][\w.]*+\(\)",
    # os.path.join, .gitignore
    rf"{_FIRST}[a-z]\w++(?:\.[A-Za-z]\w++){{2,}}+|(?<!\S)\.[a-z]\w++",
    # A hash, a key or encoded data. It is no word, and would only be cut into pieces.
    r"(?<![!-~])[!-~]{120,}+|\b(?=[a-f]*+\d)(?=\d*+[a-f])[\da-f]{8}(?:[\da-f]{4,}+|(?:-[\da-f]{4,12}){4})\b",
]
_LITERAL = regex.compile("|".join([*_PLACEHOLDERS, *_PATHS, *_IDENTIFIERS]), regex.V1)
_REFERENCE = regex.compile(
    r"(?<![\w&#.-])(?:#\d++|(?:v|\d++\.(?!\d{3}|\d++\.\d{4}))\d++(?:\.\d++)++|[A-Z]{1,9}-?\d{4}[A-Z\d-]*+)(?!\w)"
)
"""An order's number, a version or a ticket's key. Models drop digits from these now and then."""
_may_have_literal = regex.compile(r"[{%<\[&/\\_=*@#]|\$\D|--|[.:][A-Za-z]|\(\)|[!-~]{120}|[\da-f]{8}").search
_EMOJI = regex.compile(
    r"(?:(?:[\p{Extended_Pictographic}\p{Regional_Indicator}\p{Emoji_Modifier}★☆✓✗]|[#*\d]\ufe0f?\u20e3)"
    r"[\p{M}\u200d\U000e0020-\U000e007f]*+)++"
    r"|(?<!\S)(?:[:;]-?[()DP]|<3)(?![^\s.,!])"
)
RULE = re.compile(r"([^\w\s]{1,2}?|_)\1{7,}+")
"""A row of dots or dashes, or a blank to fill in."""
_may_have_emoji = regex.compile(r"[^\x00-\x7f]|[:;<]").search
_MAY_BE_LINK = regex.compile(r"(?<!\S)(?=\S*?\w(?:[.@]\w|:/))\S{4,2000}+(?!\S)")
_HOST = regex.compile(r"(?<![\w.])(?:\d{1,3}(?:\.\d{1,3}){3}(?<!\.0\d\d)|localhost(?=:))(?::\d++)?(?![\w]|\.\d)")
_BARE_DOMAIN = regex.compile(r"[A-Za-z\d]+\.[a-z]+")
_MISSING_SPACE = regex.compile(r"[^/@]+\.\p{Lu}\p{Ll}+")


@cache
def _linkifier() -> LinkifyIt:
    return LinkifyIt(options={"fuzzy_link": True}).tlds(TLDS)


def find_literals(text: str) -> Iterator[Mark]:
    """They may overlap."""
    if _may_have_literal(text):
        yield from (Mark(*found.span(), Kind.KEPT) for found in _LITERAL.finditer(text))
    yield from (Mark(*found.span(), Kind.CHECKED, found[0]) for found in _REFERENCE.finditer(text))
    yield from (Mark(*found.span(), Kind.DECORATION) for found in RULE.finditer(text))
    if _may_have_emoji(text):
        yield from (Mark(*found.span(), Kind.DECORATION) for found in _EMOJI.finditer(text))
    yield from (Mark(*found.span(), Kind.KEPT) for found in _HOST.finditer(text))
    for word in _MAY_BE_LINK.finditer(text):
        for link in _linkifier().match(word[0]) or ():
            span = word.start() + link.index, word.start() + link.last_index
            if _BARE_DOMAIN.fullmatch(link.raw):  # Amazon.com is also a name in the news.
                yield Mark(*span, Kind.CHECKED, link.raw)
            elif not _MISSING_SPACE.fullmatch(link.raw):  # "It broke.Now what?"
                yield Mark(*span, Kind.KEPT)
