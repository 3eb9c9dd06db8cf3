"""Cuts a text into the sentences to translate. Whatever lies between them stays as it is."""

import html
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise

import regex

from sparkinfer.tasks.line_wraps import Span
from sparkinfer.tasks.rich_text.blocks import find_blocks
from sparkinfer.tasks.rich_text.html_elements import find_raw_text, pair_markers
from sparkinfer.tasks.rich_text.inline import find_inline
from sparkinfer.tasks.rich_text.keep import UserTerms
from sparkinfer.tasks.rich_text.layout import find_layout
from sparkinfer.tasks.rich_text.marked_sentence import Part, Sentence
from sparkinfer.tasks.rich_text.marks import Kind, Mark, View, has_letter, merge, overwrite
from sparkinfer.tasks.rich_text.protected_spans import RULE, find_literals
from sparkinfer.tasks.rich_text.sentence_ends import shown_to_splitter, with_sentence_ends
from sparkinfer.tasks.rich_text.short_texts import is_signature, is_untranslatable
from sparkinfer.tasks.rich_text.string_escapes import find_escapes
from sparkinfer.tasks.rich_text.vocabulary import Vocabulary
from sparkinfer.tasks.sentences import split_evenly, split_lines

_LATIN_LETTER = regex.compile(r"\p{Latin}")
_NON_LATIN_LETTER = regex.compile(r"(?![\p{Latin}\p{Common}])\p{L}")
_MOST_MARKS = 40
"""In one sentence. No model copies so many stand-ins, and each phrase with markers costs a translation."""


class Document:
    def __init__(self, text: str, vocabulary: Vocabulary, terms: UserTerms) -> None:
        self.text, self._length = text, len(text.strip())
        escapes = list(find_escapes(text, vocabulary))
        markup = merge([*escapes, *_find_markup(text)])
        layout = find_layout(text, markup)
        wraps = [mark for mark in layout if mark.kind is Kind.WRAP]
        # A path may hold what markdown takes for an escape, and a link an entity.
        in_literals = {m for m in markup if text[m.start] in "\\&" and m.kind is not Kind.SPACE} - set(escapes)
        hidden = [mark for mark in markup if mark not in in_literals]
        protected = [
            *find_literals(overwrite(text, hidden, lambda _: " ")),
            *vocabulary.find_control_tokens(text),
            *terms.find(text, overwrite(text, wraps, lambda _: " ")),
        ]
        marks = merge([*layout, *markup, *protected])
        unknown = vocabulary.find_unknown(overwrite(text, marks, lambda mark: _as_character(mark, vocabulary)))
        marks = merge([*(vocabulary.with_plain_spelling(mark, text) for mark in unknown), *marks])
        self._marks = _separate_items(text, with_sentence_ends(text, _join_neighbours(text, marks)))
        self._unknown = unknown
        self._escapes = {m.reads_as: text[m.start : m.end] for m in escapes if m.reads_as in ("'", '"')}
        self.has_unknown_script = False
        """Whether a sentence so far is mostly in a script that the model lacks, and so stays untranslated."""
        self._is_html = any(text[mark.start] in "<&" and mark.kind is not Kind.KEPT for mark in markup)
        self._view = View(text, self._marks, lambda mark: shown_to_splitter(text, mark))

    def sentences(self, language: str) -> Iterator[tuple[Span, Sentence]]:
        """Those with something to translate, each with the span to pass to `split`."""
        spans = split_lines(self._view.text, language)
        signatures = {span for previous, span in pairwise(spans) if self._is_signature(previous, span)}
        return self._sentences([span for span in spans if span not in signatures])

    def split(self, span: Span, parts: int) -> Iterator[tuple[Span, Sentence]]:
        return self._sentences(split_evenly(self._view.text, span, parts))

    def _is_signature(self, previous: Span, span: Span) -> bool:
        shown = self._view.text
        return "\n" in shown[previous[1] : span[0]] and is_signature(shown[slice(*previous)], shown[slice(*span)])

    def _sentences(self, spans: list[Span]) -> Iterator[tuple[Span, Sentence]]:
        for span in spans:
            start, end = self._view.source_span(span)
            first, last = (bisect_left(self._marks, (offset,)) for offset in (start, end))
            if not has_letter(self._view.text, *span):
                continue
            count = sum(mark.kind not in (Kind.WRAP, Kind.SPELLING) for mark in self._marks[first:last])
            if count > _MOST_MARKS and span[1] - span[0] > 1:
                yield from self.split(span, count // _MOST_MARKS + 1)
                continue
            sentence = self._sentence(start, end, first, last)
            prose = "".join(part.reads_as for part in sentence.parts if part.kind in (Kind.PROSE, Kind.SPELLING))
            self.has_unknown_script |= self._is_in_unknown_script(start, end, prose)
            if has_letter(prose) and not is_untranslatable(prose):
                yield span, sentence

    def _is_in_unknown_script(self, start: int, end: int, prose: str) -> bool:
        first, last = (bisect_left(self._unknown, (offset,)) for offset in (start, end))
        lacking = sum(len(_NON_LATIN_LETTER.findall(self.text, *mark[:2])) for mark in self._unknown[first:last])
        return lacking > 1 and lacking > len(_LATIN_LETTER.findall(prose))

    def _sentence(self, start: int, end: int, first: int, last: int) -> Sentence:
        """With the markers at its edges whose partners are inside it."""
        marks, depth, lowest = self._marks, 0, 0
        for mark in marks[first:last]:
            depth += (mark.kind is Kind.OPEN) - (mark.kind is Kind.CLOSE)
            lowest = min(lowest, depth)
        for _ in range(-lowest):
            if first and marks[first - 1].kind is Kind.OPEN and marks[first - 1].end == start:
                first -= 1
                start = marks[first].start
        for _ in range(depth - lowest):
            if last < len(marks) and marks[last].kind is Kind.CLOSE and marks[last].start == end:
                end = marks[last].end
                last += 1
        parts, done = [], start
        for mark in marks[first:last]:
            parts += [Part.prose(self.text[done : mark.start]), self._part(mark)]
            done = mark.end
        parts.append(Part.prose(self.text[done:end]))
        is_whole_text = end - start == self._length
        return Sentence((start, end), [part for part in parts if part.written], self._entities(parts), is_whole_text)

    def _entities(self, parts: list[Part]) -> dict[int, str]:
        """Those that the sentence uses. The model's words may not end a quoted string, or open a tag in HTML."""
        prose = "".join(part.written for part in parts if part.kind is Kind.PROSE)
        needed = self._escapes | {character: html.escape(character) for character in "<&" if self._is_html}
        escapes = {character: escape for character, escape in needed.items() if character not in prose}
        used = {part.reads_as: part.written for part in parts if part.kind is Kind.SPELLING and len(part.written) > 1}
        return {ord(character): entity for character, entity in (escapes | used).items() if len(character) == 1}

    def _part(self, mark: Mark) -> Part:
        if mark.kind is Kind.WRAP:
            return Part.prose(" ")
        written = mark.rewritten or self.text[mark.start : mark.end]
        return Part(mark.kind, written, " " if mark.kind is Kind.SPACE else mark.reads_as)


def _find_markup(text: str) -> list[Mark]:
    blocks, link_labels = find_blocks(text)
    opaque = merge(mark for mark in blocks if text[mark.start : mark.end] != "|")
    opaque = merge([*opaque, *find_raw_text(overwrite(text, opaque, lambda _: " "))])
    # A comment or a template's tag may stand inside a tag, which has to stay one.
    shown = overwrite(text, opaque, lambda mark: "\n" if mark.kind is Kind.BREAK else "x")
    alone, markers = find_inline(RULE.sub(lambda rule: "." * len(rule[0]), shown), link_labels)
    return merge([*blocks, *opaque, *alone, *pair_markers(text, markers)])


def _as_character(mark: Mark, vocabulary: Vocabulary) -> str:
    """An entity may be a letter of a name, or a symbol, that the model lacks."""
    is_entity = len(mark.reads_as) == 1 and mark.kind is not Kind.SPACE
    return mark.reads_as if is_entity and (mark.reads_as.isalpha() or vocabulary.lacks(mark.reads_as)) else "\n"


def _join_neighbours(text: str, marks: list[Mark]) -> list[Mark]:
    """Spans that touch share a stand-in."""
    joined: list[Mark] = []
    for mark in marks:
        last = joined[-1] if joined else None
        if last and last.kind is mark.kind and mark.kind in (Kind.KEPT, Kind.DECORATION):
            is_next = last.end == mark.start or (mark.kind is Kind.DECORATION and text[last.end : mark.start] == " ")
            if is_next:
                mark = Mark(joined.pop().start, mark.end, mark.kind)
        joined.append(mark)
    return joined


def _separate_items(text: str, marks: list[Mark]) -> list[Mark]:
    """Elements side by side with no prose around them, as in <a>Home</a> <a>Help</a>, are not one sentence."""
    opened: list[tuple[int, bool]] = []
    at_start, done = True, 0
    for i, (mark, following) in enumerate(pairwise(marks)):
        if before := text[done : mark.start].rstrip(" "):
            at_start = before[-1] in "\r\n" or (at_start and not has_letter(before))
        done = mark.end
        if mark.kind is Kind.BREAK:
            at_start = True
        elif mark.kind is Kind.OPEN:
            opened.append((i, at_start))
        elif mark.kind is Kind.CLOSE and opened:
            opening, began_line = opened.pop()
            if not (began_line and following.kind is Kind.OPEN):
                continue
            if _are_apart(text, marks[opening], mark, following):
                marks[opening], marks[i] = (marks[k]._replace(kind=Kind.BREAK) for k in (opening, i))
                at_start = True
    return marks


def _are_apart(text: str, opening: Mark, closing: Mark, following: Mark) -> bool:
    """An editor cuts running text into elements too, and leaves a space in one of them."""
    gap, after = text[closing.end : following.start], text[following.end : following.end + 2]
    is_padded = text[opening.end] == " " == text[closing.start - 1]
    if has_letter(gap) or (not is_padded and " " in (text[closing.start - 1], after[:1])):
        return False
    return not ((is_padded or " " in gap) and after.lstrip()[:1].islower())
