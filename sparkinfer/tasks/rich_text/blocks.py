"""The structure that takes whole lines: code, front matter, link definitions and tables."""

import re
from functools import cache
from typing import Any, NamedTuple

from markdown_it import MarkdownIt

from sparkinfer.tasks.line_wraps import LIST_MARKER
from sparkinfer.tasks.rich_text.marks import Kind, Mark
from sparkinfer.tasks.rich_text.pasted_code import find_pasted_code

_may_have_blocks = re.compile(r"```|~~~|\||\]:|    |\t").search
_NEWLINE = re.compile(r"\r\n?|\n")
_FRONT_MATTER = re.compile(r"---\r?\n[\w-]+:.*\n(?:(?:[\w-]+:|[ -] ).*\n)*---(?=\r?\n|$)")
CELL_BORDER = re.compile(r"(?<!\\)\|")
_DIVIDER = re.compile(r"^~{5,}+(?=[ \r]*+$)", re.MULTILINE)
_PROSE = re.compile(r"<|[^\x00-\x7f]|[A-Z][\w']*+(?:,? [\w']++){2}(?!\()|(?s:.*[a-z][.!?]$)")
_CODE_SIGNS = re.compile(r"\w[(\[]|[=\\]|[{;]$|^ *[$}#]| --?[a-z]", re.MULTILINE)


class Blocks(NamedTuple):
    marks: list[Mark]
    link_labels: dict[str, Any]
    """Those that the text defines, as markdown-it spells them."""


@cache
def _parser() -> MarkdownIt:
    return MarkdownIt("commonmark").enable("table").disable("inline")


def find_blocks(text: str) -> Blocks:
    """Code, front matter and link definitions, each as a whole, and the borders of a table's cells."""
    marks = [Mark(*found.span(), Kind.BREAK)] if (found := _FRONT_MATTER.match(text)) else []
    marks += find_pasted_code(text)
    if not _may_have_blocks(text):
        return Blocks(marks, {})
    environment: dict[str, Any] = {}
    tokens = _parser().parse(_DIVIDER.sub("***", text), environment)
    breaks = [found.span() for found in _NEWLINE.finditer(text)]
    starts, ends = [0, *(end for _, end in breaks)], [*(start for start, _ in breaks), len(text)]
    is_html = text.lstrip().startswith("<")
    is_markdown = any(token.type == "fence" or token.markup.startswith("#") for token in tokens)
    labels = environment.get("references", {})
    whole = [definition["map"] for definition in (*labels.values(), *environment.get("duplicate_refs", ()))]
    introduction = ""
    for token in tokens:
        if token.type == "inline":
            introduction = token.content
        elif token.type == "fence":
            whole.append(token.map)
        elif token.type == "code_block" and not is_html:
            if _is_code(token.content, is_expected=is_markdown or introduction.endswith(":")):
                whole.append(token.map)
        elif token.type == "table_open" and token.map:
            borders = CELL_BORDER.finditer(text, starts[token.map[0]], ends[token.map[1] - 1])
            marks += [Mark(*border.span(), Kind.BREAK) for border in borders]
    return Blocks(marks + [Mark(starts[first], ends[last - 1], Kind.BREAK) for first, last in whole], labels)


def _is_code(block: str, is_expected: bool) -> bool:
    """Markdown takes any indented block for code, but e-mails indent their prose."""
    block = block.strip()
    if _PROSE.match(block) or LIST_MARKER.match(block):
        return False
    return bool(_CODE_SIGNS.search(block)) or (is_expected and not block[:1].isupper())
