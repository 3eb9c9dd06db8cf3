"""Strings that end a generated text, wherever they lie among its tokens."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sparkinfer.models.prepared import Model
from sparkinfer.sequences import Array


class StopStrings:
    def __init__(self, model: Model, strings: Sequence[str], cleans_spaces: bool | None) -> None:
        self._model, self._cleans_spaces = model, cleans_spaces
        self._search = re.compile("|".join(map(re.escape, strings))).search
        # A token has a byte at least. One more, since a tokenizer may drop the space that a text begins with.
        self._reach = max(len(string.encode()) for string in strings) + 1

    @classmethod
    def of(cls, model: Model, settings: Mapping[str, Any]) -> "StopStrings | None":
        """Those of the setting `stop`, which holds the other arguments."""
        return cls(model, **settings["stop"]) if settings.get("stop") else None

    def reached(self, written: Sequence[list[int]]) -> Array:
        """For each text, whether its last token has completed a stop string."""
        found = self._found([ids[-self._reach :] for ids in written])
        # An end by itself can read otherwise than the whole text does, if it begins within a character.
        found[found] = self._found([written[row] for row in np.flatnonzero(found).tolist()])
        return found

    def start_in(self, text: str) -> int | None:
        found = self._search(text)
        return found.start() if found else None

    def _found(self, rows: list[list[int]]) -> Array:
        texts = self._model.tokenizer.decode(rows, cleans_spaces=self._cleans_spaces)
        return np.array([self._search(text) is not None for text in texts], bool)
