"""Reads the escapes of JSON, URLs and HTML as the characters that they stand for."""

import codecs
import html
from urllib.parse import unquote

import regex

from sparkinfer.tasks.rewritten_text import RewrittenText

_NO_ESCAPE = r"""
    # A Windows path has a drive or a domain, or a backslash that no string literal would have.
    (?: (?<= \b[A-Za-z]: | \b[A-Z]{2,15} ) \\ (?! \\ | [nrt][^a-z] | u[\dA-Fa-f]{4} )
      | (?:\\\\[\w.-]++)? \\ [^\W_bfnrtux] ) [^\s"]*+
    # The wildcards of SQL's LIKE.
  | (?<=') % [^%'\n]{1,64} %'
"""
_ESCAPE = r"""
    (?P<utf16> \\u[Dd][89ABab][\dA-Fa-f]{2} \\u[Dd][C-Fc-f][\dA-Fa-f]{2} | \\u[\dA-Fa-f]{4} )
    # JSON within JSON has two backslashes.
  | \\\\ (?P<control> [nrt] (?![a-z]) ) | \\ (?P<control> [bfnrt] ) | \\ (?P<itself> ["'/\\] )
    # One character, which is never an ASCII letter or digit.
  | (?i: %(?:25)? (?P<ascii> 0[9ad] | 2[\da-f] | 3[a-f] | [46]0 | 5[b-f] | 7[b-e] )
       | (?P<utf8> %[c-f][\da-f] (?:%[89ab][\da-f]){1,3} ) )
  | & (?:amp;)? (?P<entity> \#\d{1,7}; | \#[xX][\dA-Fa-f]{1,6}; | [A-Za-z][A-Za-z\d]{1,31}; )
    # A space in a URL's query, unless it is part of an e-mail address.
  | \+ (?<= \w=[^\s&=]{,200} [\w)] \+ ) (?! [\w.+-]{,64} (?:@|%40) )
"""
_IN_JSON = regex.compile(rf"(?=[\\%&+]) (?:{_ESCAPE})", regex.VERBOSE)
_IN_OTHER_TEXT = regex.compile(rf"(?=[\\%&+]) (?: (?:{_NO_ESCAPE}) (*SKIP)(*FAIL) | {_ESCAPE})", regex.VERBOSE)
_has_json = regex.compile(r'[{,]\s*+"[^"\n]{1,200}"\s*+:').search
_CONTROLS = {"b": " ", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}


def unescape(text: str) -> RewrittenText:
    return RewrittenText(text, _IN_JSON if _has_json(text) else _IN_OTHER_TEXT, _character)


def _character(escape: regex.Match[str]) -> str:
    if escape["utf16"]:
        return codecs.decode(bytes.fromhex(escape[0].replace("\\u", "")), "utf-16-be", "replace")
    if escape["control"]:
        return _CONTROLS[escape["control"]]
    if escape["ascii"]:
        return chr(int(escape["ascii"], 16))
    if escape["utf8"]:
        return unquote(escape[0])
    if escape["entity"]:
        return html.unescape(f"&{escape['entity']}") or " "
    return escape["itself"] or " "
