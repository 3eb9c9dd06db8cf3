"""A text that is easier to read than the one given, and the way back to the given one's offsets."""

from collections.abc import Callable, Sequence

import numpy as np
import regex

from sparkinfer.sequences import Array


class RewrittenText:
    """`given`, with what `replace` makes of each match of `pattern`. That may not be empty."""

    def __init__(self, given: str, pattern: regex.Pattern[str], replace: Callable[[regex.Match[str]], str]) -> None:
        bounds = [(0, 0)]

        def record(found: regex.Match[str]) -> str:
            replacement = replace(found)
            start = bounds[-1][0] + found.start() - bounds[-1][1]
            bounds.extend([(start, found.start()), (start + len(replacement), found.end())])
            return replacement

        self.given = given
        self.text = pattern.sub(record, given)
        self._bounds = np.array([*bounds, (len(self.text), len(given))]).T
        """Where the replaced stretches start and end, in both forms."""

    def original_offsets(self, offsets: Array | Sequence[int]) -> Array:
        original: Array = np.interp(offsets, self._bounds[0], self._bounds[1]).round().astype(np.int64)
        return original
