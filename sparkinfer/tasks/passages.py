"""The tokens at which the lines and the sentences of texts begin."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from sparkinfer.sequences import Array
from sparkinfer.tasks.line_wraps import LINE
from sparkinfer.tasks.sentences import split_sentences
from sparkinfer.tasks.words import Words


def line_numbers(texts: Sequence[str], words: Words) -> Array:
    """For each token, a number that grows with each text and each line."""
    begins = np.zeros(len(words.starts) + 1, bool)
    begins[words.tokens.starts] = True
    for row, text in enumerate(texts):
        if len(starts := [line.start() for line in LINE.finditer(text)]) > 1:
            begins[_first_tokens(words, row, starts)] = True
    return begins[:-1].cumsum()


def passages(texts: Sequence[str], words: Words, read: Array, max_unsplit_tokens: int) -> tuple[Array, Array, Array]:
    """What a model is to read apart: a short text whole, and a longer one by its sentences.

    Gives each passage's row, its first token among those of all rows, and its length.

    Args:
        read: How many tokens to read of each text.
    """
    rows, firsts, lengths = [], [], []
    for row, (origin, count) in enumerate(zip(words.tokens.starts.tolist(), read.tolist(), strict=True)):
        cuts = [origin, origin + count]
        if count > max_unsplit_tokens:
            starts = [start for start, _ in split_sentences(texts[row][: words.ends[cuts[1] - 1]], "en")[1:]]
            cuts = sorted({*cuts, *np.minimum(_first_tokens(words, row, starts), cuts[1]).tolist()})
        rows += [row] * (len(cuts) - 1)
        firsts += cuts[:-1]
        lengths += [end - start for start, end in pairwise(cuts)]
    return np.array(rows), np.array(firsts), np.array(lengths)


def _first_tokens(words: Words, row: int, offsets: list[int]) -> Array:
    """The token that begins the first word at or after each offset into a text, or else the text's end."""
    own = words.tokens.token_indices(np.array([row]))
    firsts = own[words.begins_word[own] & words.in_word[own]]
    end = words.tokens.starts[row] + len(own)
    found: Array = np.append(firsts, end)[words.starts[firsts].searchsorted(offsets)]
    return found
