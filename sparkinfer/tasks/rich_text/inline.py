"""Finds tags, entities, code spans, links and emphasis with markdown-it, whose tokens do not say where they are."""

import html
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from markdown_it import MarkdownIt, rules_inline
from markdown_it.common.utils import normalizeReference
from markdown_it.rules_inline import StateInline

from sparkinfer.tasks.line_wraps import is_function_word
from sparkinfer.tasks.rich_text.marks import Kind, Mark, is_word_character

_Rule = Callable[[StateInline, bool], bool]

_may_have_markup = re.compile(r"[<&`*_~\[\\]").search
_PARAGRAPH_END = re.compile(r"\n[ \t\r]*\n|\Z")
# Browsers and templates take more for a tag than CommonMark does: <o:p>, <0>, <a href=/?q=1>, <div @click="go">.
_LOOSE_TAG = re.compile(r"""</?(?:\d+|[A-Za-z][\w:.-]*+(?:\s(?=[^<>]*=)(?:"[^"<]*"|[^<>])*+)?)/?>""")
_TAG = re.compile(r"<(/?)([\w:.-]+)")
_INSIDE_A_NAME = re.compile(r"[/\\(]|\.\w")
_PLACEHOLDER = re.compile(r"(?:__|\*\|)([a-z][A-Za-z\d_]*?|[A-Z][A-Z\d_]+?)(?:__|\|\*)")
_STRESSED = re.compile(r"\w+ly|always|none|nothing|both|now|without|important|note|warning|bold", re.IGNORECASE)
_QUOTES = "'\"‘’‚“”„«»"


class Marker(NamedTuple):
    """A mark that is OPEN or CLOSE only if it has a partner."""

    mark: Mark
    name: str
    """An element's, in lower case; or markdown's own marker."""


class _AnyLabel(dict[str, Any]):
    """A row may hold a link such as [text][label] without the label's definition."""

    def __contains__(self, _: object) -> bool:
        return True

    def get(self, *_: Any) -> Any:
        return {"href": "", "title": ""}

    __getitem__ = get


def find_inline(text: str, link_labels: dict[str, Any]) -> tuple[list[Mark], list[Marker]]:
    """The marks that stand alone, and the markers that may pair."""
    marks: list[Mark] = []
    markers: list[Marker] = []
    start = 0
    for end in _PARAGRAPH_END.finditer(text):
        if _may_have_markup(text, start, end.start()):
            for mark, name in _parse(text[start : end.start()], link_labels):
                mark = mark._replace(start=start + mark.start, end=start + mark.end)
                if name:
                    markers.append(Marker(mark, name))
                else:
                    marks.append(mark)
        start = end.end()
    return marks, markers


def _parse(source: str, link_labels: dict[str, Any]) -> Iterator[Marker]:
    environment: dict[str, Any] = {"references": _AnyLabel(), "defined": link_labels, "source": source, "found": []}
    parser, opened = _parser(), []
    for token in parser.inline.parse(source, parser, environment, []):
        if token.nesting and "offset" in token.meta:
            # Of the two asterisks of strong emphasis, the inner one has the token.
            start = token.meta["offset"] - (token.type == "strong_open")
            mark = Mark(start, start + len(token.markup), Kind.OPEN if token.nesting > 0 else Kind.CLOSE)
            if token.nesting > 0:
                opened.append(mark)
            elif _is_emphasis(source, opening := opened.pop(), mark):
                yield from (Marker(opening, token.markup), Marker(mark, token.markup))
    yield from environment["found"]


def _is_emphasis(source: str, opening: Mark, closing: Mark) -> bool:
    """Not the stars of 2*3*4, or the underscores of /_static_/, __init__.py and placeholders: __count__, *|NAME|*."""
    name = _PLACEHOLDER.fullmatch(source, opening.start, closing.end)
    if name and not (is_function_word(name[1]) or _STRESSED.fullmatch(name[1])):
        return False
    before = source[opening.start - 1 : opening.start]
    return not (before in ("/", "\\") or is_word_character(before) or _INSIDE_A_NAME.match(source, closing.end))


@cache
def _parser() -> MarkdownIt:
    # The pass that joins tokens is text_collapse before version 3.
    unused = ["fragments_join", "text_collapse", "newline"]
    parser = MarkdownIt("commonmark").enable("strikethrough").disable(unused, ignoreInvalid=True)
    # Every destination is kept as it is written.
    parser.validateLink, parser.normalizeLink = lambda url: True, lambda url: url  # type: ignore[method-assign]
    rules = {
        "escape": _recorded(rules_inline.escape, _escape),
        "backticks": _recorded(_backticks, _whole(Kind.KEPT)),
        "strikethrough": _with_offsets(rules_inline.strikethrough.tokenize),
        "emphasis": _with_offsets(rules_inline.emphasis.tokenize),
        "link": _recorded(_bracketed(rules_inline.link), _link),
        "image": _recorded(_bracketed(rules_inline.image), _whole(Kind.DECORATION)),
        "autolink": _recorded(rules_inline.autolink, _whole(Kind.KEPT)),
        "html_inline": _recorded(_any_tag, _tag),
        "entity": _recorded(rules_inline.entity, _entity),
    }
    for name, rule in rules.items():
        parser.inline.ruler.at(name, rule)
    return parser


def _recorded(rule: _Rule, describe: Callable[[StateInline, int], list[Marker]]) -> _Rule:
    """`describe` is given the state after a match, and the match's start."""

    def record(state: StateInline, silent: bool) -> bool:
        start = state.pos
        matched = rule(state, silent)
        # An image's description is parsed again by itself, with offsets of its own.
        if matched and not silent and state.src is state.env["source"]:
            state.env["found"] += describe(state, start)
        return matched

    return record


def _with_offsets(rule: _Rule) -> _Rule:
    """These rules add a token for each delimiter, and a later pass says which of them pair."""

    def record(state: StateInline, silent: bool) -> bool:
        start = state.pos
        if not rule(state, silent):
            return False
        offset, tokens = state.pos, reversed(state.tokens)
        while offset > start:
            token = next(tokens)
            offset = token.meta["offset"] = offset - len(token.content)
        return True

    return record


def _backticks(state: StateInline, silent: bool) -> bool:
    """Between two letters, a backtick is someone's apostrophe."""
    at = state.pos
    is_apostrophe = state.src[at - 1 : at].isalpha() and state.src[at + 1 : at + 2].isalpha()
    return not is_apostrophe and rules_inline.backtick(state, silent)


def _any_tag(state: StateInline, silent: bool) -> bool:
    if state.src[state.pos] != "<":
        return False
    if rules_inline.html_inline(state, silent):
        return True
    if found := _LOOSE_TAG.match(state.src, state.pos, state.posMax):
        state.pos = found.end()
    return bool(found)


def _bracketed(rule: _Rule) -> _Rule:
    """Words in one pair of brackets are a link only if the text defines them as a label."""

    def checked(state: StateInline, silent: bool) -> bool:
        start = state.pos
        if not rule(state, True):
            return False
        written = state.src[start : state.pos].removeprefix("!")
        if written[-1] == "]" and "][" not in written and normalizeReference(written[1:-1]) not in state.env["defined"]:
            state.pos = start
            return False
        if not silent:
            state.pos = start
            rule(state, False)
        return True

    return checked


def _whole(kind: Kind) -> Callable[[StateInline, int], list[Marker]]:
    return lambda state, start: [Marker(Mark(start, state.pos, kind), "")]


def _escape(state: StateInline, start: int) -> list[Marker]:
    escaped = state.src[start + 1 : state.pos]
    return _whole(Kind.KEPT)(state, start) if escaped.strip() and not escaped.isalnum() else []


def _link(state: StateInline, start: int) -> list[Marker]:
    text_end = state.md.helpers.parseLinkLabel(state, start)
    if state.src[text_end : state.pos] in ("]", "][]"):  # The text is the label of its definition.
        return _whole(Kind.KEPT)(state, start)
    return [Marker(Mark(start, start + 1, Kind.OPEN), "["), Marker(Mark(text_end, state.pos, Kind.CLOSE), "[")]


def _tag(state: StateInline, start: int) -> list[Marker]:
    if found := _TAG.match(state.src, start):
        return [Marker(Mark(start, state.pos, Kind.CLOSE if found[1] else Kind.OPEN), found[2].lower())]
    return _whole(Kind.DECORATION)(state, start)


def _entity(state: StateInline, start: int) -> list[Marker]:
    character = html.unescape(state.src[start : state.pos])
    if character.isspace():
        kind = Kind.SPACE
    elif character.isalpha() or character in _QUOTES or character == "&":
        kind = Kind.SPELLING
    elif character == "\xad":  # Where a word may be hyphenated says nothing about its translation.
        kind, character = Kind.SPELLING, ""
    else:
        kind = Kind.KEPT if character in "<>" else Kind.CHECKED
    return [Marker(Mark(start, state.pos, kind, character), "")]
