"""Groups inputs into batches by their cost: tokens, or the values of a tensor."""

from collections.abc import Iterator

import numpy as np

from sparkinfer.sequences import Array


def batches(lengths: Array, max_tokens: int | None, max_rows: int | None, pads: bool) -> Iterator[Array]:
    """The indices of each batch, longest first, so that a lack of memory shows at once.

    A sequence that is over the budget goes alone.
    """
    order = np.argsort(-lengths, kind="stable")
    ordered = lengths[order]
    totals = ordered.cumsum()
    start = 0
    while start < len(order):
        if max_tokens is None:
            count = len(order)
        elif pads:
            count = max_tokens // max(int(ordered[start]), 1)
        else:
            count = int(totals.searchsorted(totals[start] - ordered[start] + max_tokens, "right")) - start
        count = max(min(count, max_rows or count), 1)
        yield order[start : start + count]
        start += count


def by_group(chosen: Array, groups: Array | None) -> list[Array]:
    """The chosen inputs, divided so that each part can run together."""
    if groups is None:
        return [chosen]
    ordered = chosen[np.argsort(groups[chosen], kind="stable")]
    return np.split(ordered, np.flatnonzero(np.diff(groups[ordered])) + 1)


def chunks(sizes: list[int], limit: int) -> Iterator[slice]:
    """Runs of rows whose sizes add up to about `limit`, so that only so much is held as tokens."""
    start = total = 0
    for row, size in enumerate(sizes):
        total += size
        if total >= limit:
            yield slice(start, row + 1)
            start, total = row + 1, 0
    if start < len(sizes):
        yield slice(start, len(sizes))
