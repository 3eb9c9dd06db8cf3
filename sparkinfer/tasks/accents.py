"""Composes accents (NFC), as they were in a model's training text, and leads offsets back to the text as given."""

import unicodedata
from collections.abc import Sequence

import regex

from sparkinfer.sequences import Array
from sparkinfer.tasks.rewritten_text import RewrittenText

# Unicode's own limit on a run of marks. Sorting a longer one would take quadratic time.
_MAY_CHANGE = regex.compile(r"(?s).?[\p{M}\p{NFC_QC=Maybe}\p{NFC_QC=No}]{1,30}")


class NormalizedTexts:
    def __init__(self, texts: Sequence[str]) -> None:
        self.given = texts
        self._changed = {
            row: RewrittenText(text, _MAY_CHANGE, lambda found: unicodedata.normalize("NFC", found[0]))
            for row, text in enumerate(texts)
            if not unicodedata.is_normalized("NFC", text)
        }
        self.texts = [self._changed[row].text if row in self._changed else text for row, text in enumerate(texts)]

    def original_offsets(self, rows: Array, offsets: Array) -> Array:
        """Where each offset into `self.texts[row]` lies in the text as given. `rows` ascends."""
        original = offsets.copy()
        for row, normalized in self._changed.items():
            own = slice(*rows.searchsorted([row, row + 1]))
            original[own] = normalized.original_offsets(offsets[own])
        return original
