"""Translates one sentence, in as many turns as it takes to get its protected spans and its markers back."""

from itertools import groupby
from typing import NamedTuple

import regex

from sparkinfer.tasks.rich_text import capitals, short_texts
from sparkinfer.tasks.rich_text.alignment import Aligner
from sparkinfer.tasks.rich_text.marked_sentence import STAND_INS, Sentence, Source
from sparkinfer.tasks.rich_text.marks import Kind, has_letter
from sparkinfer.tasks.rich_text.turns import Turns, translate_alone
from sparkinfer.tasks.rich_text.vocabulary import Vocabulary

_FRAGMENT = regex.compile(r"([\s.,;:!?)\]]*)(.*?)([(\[]*\s*)", regex.DOTALL)


class Result(NamedTuple):
    text: str
    is_cut: bool
    fell_back: bool = False


def translate(sentence: Sentence, vocabulary: Vocabulary) -> Turns[Result]:
    """The first turn asks for the whole sentence."""
    runs: list[str] = []
    if all_capitals := capitals.is_in_capitals(sentence):
        sentence = capitals.in_usual_case(sentence, vocabulary)
    else:
        sentence, runs = capitals.with_runs_in_usual_case(sentence, vocabulary)
    if all(part.kind in (Kind.PROSE, Kind.SPELLING) for part in sentence.parts) and not runs:
        return (yield from _translate_prose(sentence, all_capitals))

    tried: list[str] = []
    # The first attempt lets the model see the spans that it usually copies. The others hide them all.
    attempts = [(STAND_INS[0], True)] + [(pattern, False) for pattern in STAND_INS]
    for pattern, shows_checked in attempts:
        source = Source(sentence, pattern, shows_checked)
        if source.text in tried or (tried and any(map(vocabulary.lacks, pattern.format(1)))):
            continue
        tried.append(source.text)
        (output,) = yield [source.text]
        if not (tokens := source.read(output.text)):
            continue
        aligner = Aligner(source.text, tokens, vocabulary)
        if not (yield from aligner.place(source.phrases, (0, len(tokens)))):
            break
        upper = [(0, len(tokens))] if all_capitals else (yield from aligner.find_all(runs))
        return Result(source.write(tokens, upper), output.is_cut, fell_back=len(tried) > 1)
    return (yield from _translate_fragments(sentence, all_capitals))


def _translate_prose(sentence: Sentence, all_capitals: bool) -> Turns[Result]:
    text, key = short_texts.without_access_key("".join(part.reads_as for part in sentence.parts))
    if sentence.is_whole_text:
        (output,), fell_back = (yield [text]), False
    else:
        output, fell_back = yield from short_texts.translate_fragment(text)
    return Result(
        _written(short_texts.with_access_key(output.text, key), sentence, all_capitals), output.is_cut, fell_back
    )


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
    outputs = yield from translate_alone(list(fragments.values()))
    for (i, words), output in zip(fragments.items(), outputs, strict=True):
        pieces[i] = _written(output.text or words, sentence, all_capitals)
    return Result("".join(pieces), any(output.is_cut for output in outputs), fell_back=True)


def _written(translation: str, sentence: Sentence, all_capitals: bool) -> str:
    return (translation.upper() if all_capitals else translation).translate(sentence.entities)
