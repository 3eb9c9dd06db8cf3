"""Dresses a plain sentence in the forms that real text takes, and says what its translation has to keep."""

import html
import re
import textwrap
from collections.abc import Callable
from html.parser import HTMLParser
from typing import NamedTuple

from markdown_it import MarkdownIt

KEEP = ["Acme Cloud", "Blue Horse Pro", re.compile(r"order-\d+-red")]
SPANS = {
    "links": ["https://example.com/the/house?q=red&n=2#top", "example.com/~team/a", "the-big-house@example.org"],
    "paths": [r"C:\Program Files\Blue House\notes.txt", "/var/log/the-house/error.log", "~/reports/summer", "a/b.py"],
    "placeholders": ["{name}", "{{ user.city }}", "%s", "%(count)d", "${HOME}", "{0}", "$USER"],
    "code": ["`print(the_house)`", "`git push --force`", "``a ` b``", "<code>open the door</code>"],
    "emoji": ["👍", "🎉🎉", "👨‍👩‍👧", "🇫🇷", "❤️", "★★★★☆"],
    "symbols": ["5 µg", "< 5", "2^10", "¥500", "±3", "12 m²", "§ 4", "~40"],
    "names": ["Dvořák", "Łódź", "Nguyễn", "Þórsdóttir", "北京", "Москва", "Erdoğan"],
    "control tokens": ["</s>", "<extra_id_0>", "<pad>", "<unk>"],
    "keep": ["Acme Cloud", "Blue Horse Pro", "order-77-red"],
}
_MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


class Dressed(NamedTuple):
    text: str
    is_intact: Callable[[str], bool]
    """Whether a translation has all that it must keep."""
    undress: Callable[[str], str] | None = None
    """A translation without the dressing, for the forms that leave the sentence's words as they were."""


class _Page(HTMLParser):
    """A page's text; and its elements, each with its attributes and the elements around it."""

    def __init__(self, page):
        super().__init__()
        self.text, self.elements, self._open = "", [], []
        self.feed(page)
        self.close()
        self.elements = [*sorted(self.elements), self._open]

    def handle_starttag(self, tag, attrs):
        self.elements.append((*self._open, self.get_starttag_text()))
        self._open.append(tag)

    def handle_endtag(self, tag):
        if self._open[-1:] == [tag]:
            self._open.pop()
        else:
            self.elements.append((f"stray {tag}",))

    def handle_data(self, data):
        if self._open[-1:] in (["script"], ["code"]):
            self.elements.append((data,))
        else:
            self.text += data


def _as_page(text, render):
    elements = _Page(render(text)).elements
    return Dressed(text, lambda out: _Page(render(out)).elements == elements, lambda out: _Page(render(out)).text)


def _with_markers(words, markers, random):
    """One or two phrases of up to four words, wherever they fall. Now and then one is inside the other."""
    words = list(words)
    places = [i for i, word in enumerate(words) if word.isalnum()]
    outer, inner = random.sample(markers, 2)
    spans = []
    for first in sorted(random.sample(places, min(len(places), random.randint(1, 2)))):
        last = max(i for i in places if i <= first + random.randrange(4))
        spans.append((first, min(last, spans[0][1]) if spans and first <= spans[0][1] else last))
    for (first, last), (opening, closing) in zip(spans[::-1], (inner, outer), strict=False):
        words[first] = opening + words[first]
        words[last] += closing
    return " ".join(words)


def in_html(sentence, random):
    markers = [("<b>", "</b>"), ("<em>", "</em>"), ('<a href="/a?b=1&amp;c=2" title="the shop">', "</a>")]
    around = [
        "<p>{}</p>",
        '<ul class="news">\n  <li>{}</li>\n</ul>',
        "<table><tr><td>{}</td></tr></table>",
        '<div><script>if (a<b) say("the end")</script>\n<h2>{}</h2><!-- the end --></div>',
    ]
    return _as_page(random.choice(around).format(_with_markers(html.escape(sentence).split(), markers, random)), str)


def in_markdown(sentence, random):
    markers = [("**", "**"), ("_", "_"), ("~~", "~~"), ("[", '](https://example.com/the_shop "the shop")')]
    around = ["{}", "## {}", "- {}", "1. {}", "> {}", "| {} |\n|---|", "{}\n\n```sh\nopen the door\n```\n"]
    text = random.choice(around).format(_with_markers(sentence.split(), markers, random))
    return _as_page(text, _MARKDOWN.render)


def wrapped(sentence, random):
    lines = textwrap.wrap(sentence, random.randint(30, 78), break_long_words=False, break_on_hyphens=False)
    margin = random.choice(["", "", "> ", "  "])
    text = random.choice(["\n", "\r\n"]).join(margin + line for line in lines) + "\n\n--\n"
    return Dressed(
        text,
        lambda out: out.startswith(margin) and out.endswith("\n\n--\n") and out.count("\n\n") == 1,
        lambda out: re.sub(r"(?m)^> |^--$", "", out),
    )


def laid_out(sentence, random):
    before, after = random.choice([("\t", "\t42\n"), ("    ", "\n"), ("  * ", "\n  * 7"), ("(a) ", "\r\n\r\n")])
    return Dressed(before + sentence + after, lambda out: out.startswith(before) and out.endswith(after))


def in_capitals(sentence, random):
    return Dressed(sentence.upper(), lambda out: out == out.upper() and out != sentence.upper())


def _with_spans(spans):
    def dress(sentence, random):
        """The spans take the place of names and nouns where there are any, as they would in real text."""
        words = sentence.split()
        nouns = [i for i in range(1, len(words)) if words[i].istitle() or words[i - 1] in ("the", "a", "of", "in")]
        places = [i for i in nouns if words[i].rstrip(".,").isalpha()] or [len(words) // 2]
        chosen = random.sample(spans, min(len(places), random.randint(1, 3)))
        for i, span in zip(random.sample(places, len(chosen)), chosen, strict=True):
            words[i] = span + words[i][len(words[i].rstrip(".,")) :]
        return Dressed(" ".join(words), lambda out: all(out.count(span) == 1 for span in chosen))

    return dress


SCORED = {"wrapped": wrapped, "HTML": in_html, "markdown": in_markdown}
UNSCORED = {"layout": laid_out, "capitals": in_capitals, **{name: _with_spans(spans) for name, spans in SPANS.items()}}
