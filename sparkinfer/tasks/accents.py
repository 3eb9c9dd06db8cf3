"""Composes accents (NFC), as they were in a model's training text, and leads offsets back to the text as given."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import regex

from sparkinfer.sequences import Array

# Unicode's own limit on a run of marks. Sorting a longer one would take quadratic time.
_MAY_CHANGE = regex.compile(r"(?s).?[\p{M}\p{NFC_QC=Maybe}\p{NFC_QC=No}]{1,30}")


class Composed:
    def __init__(self, texts: Sequence[str]) -> None:
        self.given = texts
        self.texts = list(texts)
        self._bounds: dict[int, Array] = {}
        """For each text that changed: where its changed stretches start and end, in both forms."""
        for row, text in enumerate(texts):
            if not unicodedata.is_normalized("NFC", text):
                self.texts[row], self._bounds[row] = _compose(text)

    def original_offsets(self, rows: Array, offsets: Array) -> Array:
        """Where each offset into `self.texts[row]` lies in the text as given. `rows` ascends."""
        original = offsets.copy()
        for row, (composed, given) in self._bounds.items():
            own = slice(*rows.searchsorted([row, row + 1]))
            original[own] = np.interp(offsets[own], composed, given).round()
        return original


def _compose(text: str) -> tuple[str, Array]:
    bounds = [(0, 0)]

    def replace(found: regex.Match[str]) -> str:
        composed = unicodedata.normalize("NFC", found[0])
        start = bounds[-1][0] + found.start() - bounds[-1][1]
        bounds.extend([(start, found.start()), (start + len(composed), found.end())])
        return composed

    composed = _MAY_CHANGE.sub(replace, text)
    return composed, np.array([*bounds, (len(composed), len(text))]).T
