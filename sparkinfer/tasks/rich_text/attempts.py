"""Translates one sentence, in as many turns as it takes to get its protected spans and its markers back.

Each function here is a generator. It yields the texts that it wants translated, and is sent their translations, so
that the caller can put the texts of many sentences into one batch.
"""

from collections.abc import Generator
from itertools import groupby
from typing import NamedTuple, TypeVar

import regex

from sparkinfer.tasks.lines import Span
from sparkinfer.tasks.rich_text import capitals
from sparkinfer.tasks.rich_text.alignment import find_by_context, find_similar
from sparkinfer.tasks.rich_text.marks import Kind, has_letter, is_word_character
from sparkinfer.tasks.rich_text.sentence import Phrase, Sentence, Source, tokenize
from sparkinfer.tasks.rich_text.vocabulary import Vocabulary

_STAND_INS = ("X{}", "Z{}Q")
_BRACKETS = ("[]", "()")
_SURE, _LIKELY = 0.8, 0.5
"""How like a phrase's own translation a part of the sentence's has to be."""
_FRAGMENT = regex.compile(r"([\s.,;:!?)\]]*)(.*?)([(\[]*\s*)", regex.DOTALL)


class Output(NamedTuple):
    text: str
    is_cut: bool
    """Whether some of the source or of its translation was lost."""


class Result(NamedTuple):
    text: str
    is_cut: bool
    fell_back: bool = False


_T = TypeVar("_T")
Turns = Generator[list[str], list[Output], _T]


def translate(sentence: Sentence, vocabulary: Vocabulary) -> Turns[Result]:
    """The first turn asks for the whole sentence."""
    runs: list[str] = []
    if all_capitals := capitals.is_in_capitals(sentence):
        sentence = capitals.in_usual_case(sentence, vocabulary)
    else:
        sentence, runs = capitals.with_runs_in_usual_case(sentence, vocabulary)
    if [part.kind for part in sentence.parts] == [Kind.PROSE] and not runs:
        (output,) = yield [sentence.parts[0].reads_as]
        return Result(_written(output.text, sentence, all_capitals), output.is_cut)

    tried: list[str] = []
    for pattern, shows_checked in ((_STAND_INS[0], True), *((pattern, False) for pattern in _STAND_INS)):
        source = Source(sentence, pattern, shows_checked)
        if source.text in tried or (tried and any(map(vocabulary.lacks, pattern.format(1)))):
            continue
        tried.append(source.text)
        (output,) = yield [source.text]
        if not (tokens := source.read(output.text)):
            continue
        if not (yield from _place(source.phrases, source.text, tokens, (0, len(tokens)), vocabulary)):
            break
        upper = [(0, len(tokens))] if all_capitals else (yield from _find_runs(runs, source.text, tokens))
        return Result(source.write(tokens, upper), output.is_cut, fell_back=len(tried) > 1)
    return (yield from _translate_fragments(sentence, all_capitals))


def _translate_fragments(sentence: Sentence, all_capitals: bool) -> Turns[Result]:
    """The way that cannot fail: the prose between the marks is translated piece by piece."""
    pieces: list[str] = []
    fragments: dict[int, str] = {}
    for is_prose, group in groupby(sentence.parts, lambda part: part.kind in (Kind.PROSE, Kind.SPELLING)):
        parts = list(group)
        prose = "".join(part.reads_as for part in parts)
        if is_prose and has_letter(prose):
            before, words, after = _FRAGMENT.fullmatch(prose).groups()  # type: ignore[union-attr]
            fragments[len(pieces) + 1] = words
            pieces += [before, words, after]
        else:
            pieces += [part.written for part in parts]
    outputs = (yield list(fragments.values())) if fragments else []
    for (i, words), output in zip(fragments.items(), outputs, strict=True):
        pieces[i] = _written(_like_fragment(output.text, words) or words, sentence, all_capitals)
    return Result("".join(pieces), any(output.is_cut for output in outputs), fell_back=True)


def _written(translation: str, sentence: Sentence, all_capitals: bool) -> str:
    return (translation.upper() if all_capitals else translation).translate(sentence.entities)


def _like_fragment(translation: str, words: str) -> str:
    """A model ends a few words with a full stop, as if they were a sentence."""
    return translation.strip() if words[-1] in ".。" else translation.strip().removesuffix(".").removesuffix("。")


def _place(phrases: list[Phrase], source: str, tokens: list[str], within: Span, vocabulary: Vocabulary) -> Turns[bool]:
    """Finds each phrase in the translation, inside the one around it and apart from those beside it.

    Markers shown to the model would spoil its word order and agreement, so it never sees them.
    """
    free = set(range(*within))
    # A phrase whose other marker is outside the sentence reaches to the sentence's edge, and so is placed first.
    for phrase in sorted(phrases, key=lambda phrase: bool(phrase.opening and phrase.closing)):
        span = yield from _find(_whole_words(source, phrase.start, phrase.end), source, tokens, free, vocabulary)
        if span is None:
            return False
        phrase.found = (span[0] if phrase.opening else within[0], span[1] if phrase.closing else within[1])
        if not free.issuperset(range(*phrase.found)):
            return False
        free.difference_update(range(*phrase.found))
        if not (yield from _place(phrase.inner, source, tokens, phrase.found, vocabulary)):
            return False
    return True


def _whole_words(source: str, start: int, end: int) -> Span:
    while start < end and source[start].isspace():
        start += 1
    while start < end and source[end - 1].isspace():
        end -= 1
    while start and is_word_character(source[start - 1]) and is_word_character(source[start : start + 1]):
        start -= 1
    while end and is_word_character(source[end - 1]) and is_word_character(source[end : end + 1]):
        end += 1
    return start, end


def _find(span: Span, source: str, tokens: list[str], free: set[int], vocabulary: Vocabulary) -> Turns[Span | None]:
    """By the phrase as it is written; then by its own translation; then by that of the sentence with it in brackets."""
    start, end = span
    words, expected = source[start:end], (start + end) / 2 / len(source)
    if words == source.strip() and len(free) == len(tokens):
        return 0, len(tokens)
    likeness, found = find_similar(tokenize(words), tokens, free, expected)
    if likeness == 1 and not (words.islower() and len(words) < 5):  # A name or a stand-in, not a false friend.
        return found
    if has_letter(words):
        (alone,) = yield [words]
        likeness, found = find_similar(tokenize(_like_fragment(alone.text, words)), tokens, free, expected)
        if likeness >= _SURE and len(words) > 3:
            return found
    for opening, closing in map(tuple, _BRACKETS):
        if opening in source or closing in source or vocabulary.lacks(opening) or vocabulary.lacks(closing):
            continue
        (output,) = yield [f"{source[:start]}{opening}{words}{closing}{source[end:]}"]
        if bracketed := _find_bracketed(tokenize(output.text), opening, closing, tokens, free):
            return bracketed
    return found if likeness >= _LIKELY else None


def _find_bracketed(other: list[str], opening: str, closing: str, tokens: list[str], free: set[int]) -> Span | None:
    if not other.count(opening) == other.count(closing) == 1:
        return None
    start, end = other.index(opening) + 1, other.index(closing)
    likeness, found = find_similar(other[start:end], tokens, free, (start + end) / 2 / len(other))
    if likeness < _SURE and (between := find_by_context((start, end), other, tokens)):
        overlaps = between[0] < found[1] and found[0] < between[1]
        if free.issuperset(range(*between)) and (overlaps or likeness < _LIKELY):
            return between
    return found if likeness >= _LIKELY else None


def _find_runs(runs: list[str], source: str, tokens: list[str]) -> Turns[list[Span]]:
    """The words to put in capitals again. A run that is not found stays in the usual case."""
    if not runs:
        return []
    outputs = yield runs
    everywhere = range(len(tokens))
    found = [
        find_similar(tokenize(_like_fragment(output.text, run)), tokens, everywhere, source.find(run) / len(source))
        for run, output in zip(runs, outputs, strict=True)
    ]
    return [span for likeness, span in found if likeness >= _LIKELY]
