"""Models copy words in capitals, or garble them. They are shown them in their usual case."""

import regex

from sparkinfer.tasks.rich_text.marked_sentence import Part, Sentence
from sparkinfer.tasks.rich_text.marks import Kind
from sparkinfer.tasks.rich_text.vocabulary import Vocabulary

_WORD = regex.compile(r"(?<![\p{L}\p{N}])\p{Lu}[\p{Lu}\p{M}]*+(?:['’]\p{Lu}{1,2})?(?![\p{L}\p{N}]|\.\p{Lu})")
_RUN = regex.compile(rf"{_WORD.pattern}(?:[ ,:-]++(?:\d++ )?{_WORD.pattern})*+")
_has_capitals = regex.compile(r"\p{Lu}{2}").search
_has_other_letters = regex.compile(r"(?!ß)[\p{Ll}\p{Lo}]").search
_LONGEST_ABBREVIATION = 7


def is_in_capitals(sentence: Sentence) -> bool:
    """A few letters alone, as in "USA", are an abbreviation."""
    prose = "".join(part.reads_as for part in sentence.parts if part.kind is Kind.PROSE)
    return not _has_other_letters(prose) and bool(_has_capitals(prose)) and sum(map(len, _WORD.findall(prose))) > 3


def in_usual_case(sentence: Sentence, vocabulary: Vocabulary) -> Sentence:
    """For a sentence that is all in capitals."""
    parts, is_first = [], True
    for part in sentence.parts:
        if part.kind in (Kind.PROSE, Kind.SPELLING):
            usual = _usual_case(part.reads_as, vocabulary) if part.kind is Kind.PROSE else part.reads_as.lower()
            if is_first and (first := _WORD.search(part.reads_as)):
                usual, is_first = part.reads_as[: first.start() + 1] + usual[first.start() + 1 :], False
            part = part._replace(reads_as=usual)
        parts.append(part)
    return sentence._replace(parts=parts)


def with_runs_in_usual_case(sentence: Sentence, vocabulary: Vocabulary) -> tuple[Sentence, list[str]]:
    """For the words that a sentence stresses, as in "Please DO NOT open it". Also gives each run, as it is shown."""
    runs: list[str] = []
    prose = "".join(part.reads_as for part in sentence.parts if part.kind is Kind.PROSE)
    if not _has_capitals(prose):
        return sentence, []
    is_mostly_capitals = sum(map(str.isupper, prose)) > 3 * sum(map(str.islower, prose)) > 0

    def lower(run: regex.Match[str]) -> str:
        words = _WORD.findall(run[0])
        common = [word for word in words if len(word) > 1 and _is_common_word(word, len(words) == 1, vocabulary)]
        # One word that is short, or in quotes, may as well be an abbreviation or a name.
        is_name = len(common) == 1 and (len(common[0]) < 5 or run.string.endswith(tuple("\"'“‘("), 0, run.start()))
        if not is_mostly_capitals and (is_name or len(common) * 2 <= len(words)):
            return run[0]
        usual = _usual_case(run[0], vocabulary)
        is_first = run.start() == 0 and run.string is sentence.parts[0].reads_as
        runs.append(run[0][0] + usual[1:] if is_first else usual)
        return runs[-1]

    parts = [
        Part(part.kind, part.written, _RUN.sub(lower, part.reads_as)) if part.kind is Kind.PROSE else part
        for part in sentence.parts
    ]
    return sentence._replace(parts=parts), runs


def _is_common_word(word: str, is_alone: bool, vocabulary: Vocabulary) -> bool:
    stem = regex.split("['’]", word)[0]
    is_word = vocabulary.rarity(stem.lower())[0] == 1 or (len(stem) > _LONGEST_ABBREVIATION and not is_alone)
    return is_word and _usual_case(stem, vocabulary).islower()


def _usual_case(text: str, vocabulary: Vocabulary) -> str:
    """Each word in the case that the model saw most: "the", "Paris", "NATO"."""

    def usual(word: regex.Match[str]) -> str:
        if word[0][0] == "I" and word[0][1:2] in ("", "'", "’"):
            return word[0].capitalize()
        likeliest = min((word[0].lower(), word[0].capitalize(), word[0]), key=vocabulary.rarity)
        return likeliest if len(word[0]) > 1 and vocabulary.rarity(likeliest)[0] == 1 else word[0].lower()

    return _WORD.sub(usual, text)
