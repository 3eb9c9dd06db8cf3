"""Finds which tokens make up each word, on any tokenizer that gives offsets."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from sparkinfer.models.tokenizer import FastTokenizer, Tokenizer
from sparkinfer.sequences import Array, Sequences, starts_of

LETTER = r"[[\p{L}\p{N}\p{M}]--[\p{Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]]"
"""For `regex.V1`: a letter, a digit or an accent, in a script that puts spaces between words."""

_LETTER, _SPACE, _PUNCTUATION, _UNSPACED, _MARK = range(1, 6)
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
_known_kinds = np.zeros(0x110000, np.int8)


@dataclass(frozen=True)
class Words:
    """For each token of some texts."""

    tokens: Sequences
    starts: Array
    ends: Array
    """Code points into the token's own text, without the white space around it."""
    begins_word: Array
    in_word: Array
    """False for a token that stands only for white space."""


def find_words(tokenizer: Tokenizer, texts: Sequence[str], shown: Sequence[str] | None = None) -> Words:
    """`shown` is what to tokenize in place of `texts`. What it has in place of white space is in no word."""
    assert isinstance(tokenizer, FastTokenizer)
    tokens, offsets = tokenizer.encode_with_offsets(shown or texts)
    # One space before each text and after the last, so that a text's first token begins a word.
    kinds = _kinds(" " + " ".join(texts) + " ")
    origins = (starts_of(np.array([len(text) + 1 for text in texts])) + 1).repeat(tokens.lengths)
    raw_starts, raw_ends = offsets[:, 0] + origins, offsets[:, 1] + origins

    solid = np.append(np.flatnonzero(kinds != _SPACE), len(kinds) - 1)
    solid_before = np.concatenate([[0], (kinds != _SPACE).cumsum()])
    first, last = solid_before[raw_starts], solid_before[raw_ends] - 1
    blank = last < first
    starts = np.where(blank, raw_ends, solid[first])
    ends = np.where(blank, raw_ends, solid[last] + 1)

    # SentencePiece and byte-level BPE may give a word's leading space a token of its own.
    # That token is the word's first, and the one that the model was trained to label.
    leads = np.zeros_like(blank)
    leads[:-1] = (
        blank[:-1] & ~blank[1:] & (raw_ends[:-1] == starts[1:]) & (raw_starts[1:] == starts[1:])
        & (origins[:-1] == origins[1:])
    )  # fmt: skip
    leads[leads] = _marks_space(tokenizer)[tokens.ids[leads]]

    previous_end = np.maximum.accumulate(np.concatenate([[0], ends[:-1]]))[: len(ends)]
    here, before = kinds[starts], kinds[np.maximum(previous_end - 1, 0)]
    unspaced = ((here == _UNSPACED) | (before == _UNSPACED)) & (here != _MARK)
    if (continuations := _continuations(tokenizer)) is not None:
        begins = ~continuations[tokens.ids] | (unspaced & (starts >= previous_end))
    else:
        spaced = starts - previous_end > solid_before[starts] - solid_before[previous_end]
        punctuated = ((here == _PUNCTUATION) | (before == _PUNCTUATION)) & (here != _MARK)
        # Tokens that share a character, as the bytes of one emoji do, stay together.
        begins = (spaced | punctuated | unspaced | np.roll(blank, 1)) & (starts >= previous_end)
    begins = (begins | leads) & ~np.roll(leads, 1)
    begins[tokens.starts[tokens.lengths > 0]] = True
    return Words(tokens, starts - origins, ends - origins, begins, ~blank | leads)


@lru_cache(maxsize=4)
def _continuations(tokenizer: FastTokenizer) -> Array | None:
    """For each id, whether it continues a word. None unless the vocabulary marks that, as WordPiece does."""
    prefix = getattr(tokenizer.backend.model, "continuing_subword_prefix", None)
    if not prefix:
        return None
    vocabulary = tokenizer.backend.get_vocab()
    return _flags(vocabulary, [token for token in vocabulary if token.startswith(prefix)])


@lru_cache(maxsize=4)
def _marks_space(tokenizer: FastTokenizer) -> Array:
    vocabulary = tokenizer.backend.get_vocab()
    return _flags(vocabulary, [token for token in ("▁", "Ġ") if token in vocabulary])


def _flags(vocabulary: dict[str, int], tokens: list[str]) -> Array:
    flags = np.zeros(max(vocabulary.values()) + 1, bool)
    flags[[vocabulary[token] for token in tokens]] = True
    return flags


def _kinds(text: str) -> Array:
    points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    for point in np.unique(points[_known_kinds[points] == 0]).tolist():
        _known_kinds[point] = _kind(chr(point))
    kinds: Array = _known_kinds[points]
    return kinds


def _kind(character: str) -> int:
    if character.isspace():
        return _SPACE
    category = unicodedata.category(character)
    if category[0] == "M":
        return _MARK
    if category[0] in "PS":
        return _PUNCTUATION
    return _UNSPACED if unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS) else _LETTER
