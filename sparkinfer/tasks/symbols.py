"""Parts words from the emoji and other symbols that touch them. WordPiece would read the two as one word."""

from collections.abc import Sequence

import numpy as np
import regex

from sparkinfer.models.tokenizer import FastTokenizer, Tokenizer
from sparkinfer.tasks.words import Words

_SYMBOL = r"[[\p{S}\p{No}\p{Co}\p{Cn}]--\p{ASCII}]"
_KEYCAP = r"\d(?=\ufe0f?\u20e3)"
_SYMBOLS = rf"(?:{_SYMBOL}|{_KEYCAP})[{_SYMBOL}\p{{Variation_Selector}}\p{{Emoji_Component}}--\p{{ASCII}}]*+"
_TOUCHING_A_WORD = regex.compile(rf"(?<=[\p{{L}}\p{{M}}]){_SYMBOLS}|{_SYMBOLS}(*SKIP)(?=\p{{L}})", regex.V1)


def blank_symbols(text: str) -> str:
    """With spaces in place of the symbols that touch a word. It has the same length, so offsets hold for both."""
    return text if text.isascii() else _TOUCHING_A_WORD.sub(lambda found: " " * len(found[0]), text)


def blank_unknown_symbols(tokenizer: Tokenizer, texts: Sequence[str], words: Words) -> list[str]:
    """As `blank_symbols`, but only within the words that the tokenizer has read as its unknown token."""
    assert isinstance(tokenizer, FastTokenizer)
    blanked = list(texts)
    if not (unknown := getattr(tokenizer.backend.model, "unk_token", None)):
        return blanked
    tokens = np.flatnonzero(words.tokens.ids == tokenizer.backend.token_to_id(unknown))
    rows = words.tokens.starts.searchsorted(tokens, "right") - 1
    characters = {row: list(texts[row]) for row in set(rows.tolist())}
    for row, start, end in zip(rows, words.starts[tokens], words.ends[tokens], strict=True):
        characters[row][start:end] = blank_symbols(texts[row][start:end])
    for row, own in characters.items():
        blanked[row] = "".join(own)
    return blanked
