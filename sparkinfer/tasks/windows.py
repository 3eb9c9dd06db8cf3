"""Cuts tokenized texts into windows, and wraps each in the model's special tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sparkinfer.models.spec import Template
from sparkinfer.sequences import Array, Sequences, ranges


@dataclass(frozen=True)
class Windows:
    """Stretches of tokenized texts."""

    tokens: Sequences
    rows: Array
    offsets: Array
    """Where each window starts in its row's tokens."""
    lengths: Array

    @property
    def starts(self) -> Array:
        """Where each window starts in `tokens.ids`."""
        starts: Array = self.tokens.starts[self.rows] + self.offsets
        return starts


def first_windows(tokens: Sequences, room: int | Array) -> Windows:
    rows = np.arange(len(tokens))
    return Windows(tokens, rows, np.zeros_like(rows), np.minimum(tokens.lengths, room))


def truncated(tokens: Sequences, room: int | Array, from_left: bool) -> Windows:
    """One window a row: its start or, where the tokenizer cuts from the left, its end."""
    first = first_windows(tokens, room)
    return replace(first, offsets=tokens.lengths - first.lengths) if from_left else first


def all_windows(tokens: Sequences, room: int | Array) -> Windows:
    """Windows that hold each token once. A row with no tokens has one empty window."""
    if (tokens.lengths <= room).all():
        return first_windows(tokens, room)
    counts = np.maximum(-(-tokens.lengths // room), 1)
    rows = np.arange(len(tokens)).repeat(counts)
    sizes = np.broadcast_to(room, len(tokens))[rows]
    offsets = ranges(np.zeros_like(counts), counts) * sizes
    return Windows(tokens, rows, offsets, np.minimum(tokens.lengths[rows] - offsets, sizes))


def pair_windows(first: Sequences, second: Sequences, room: int) -> tuple[Windows, Windows, Array]:
    """The longer text of each pair in windows, each beside the shorter text. Also which rows were cut.

    The shorter text is cut only if it would leave the longer less than a quarter of the room.
    """
    first_longer = first.lengths > second.lengths
    shorter = np.minimum(first.lengths, second.lengths)
    kept = np.minimum(shorter, room - max(room // 4, 1))
    longer = all_windows(Sequences(first.ids, np.maximum(first.lengths, second.lengths)), room - kept)

    def side(tokens: Sequences, is_longer: Array) -> Windows:
        moves = is_longer[longer.rows]
        lengths = np.where(moves, longer.lengths, kept[longer.rows])
        return Windows(tokens, longer.rows, longer.offsets * moves, lengths)

    return side(first, first_longer), side(second, ~first_longer), kept < shorter


def truncated_pairs(first: Sequences, second: Sequences, room: int, from_left: bool) -> tuple[Windows, Windows]:
    """The part of each pair that the tokenizers' "longest_first" keeps."""
    kept = np.minimum(np.minimum(first.lengths, second.lengths), room // 2)
    first_room = np.where(first.lengths > second.lengths, room - kept, kept)
    return truncated(first, first_room, from_left), truncated(second, room - first_room, from_left)


def assemble(template: Template, *texts: Windows) -> Sequences:
    """The model's input for each window, or for each pair of windows."""
    # Every sequence is a few stretches of one pool, which holds the special tokens and the texts in turn.
    count = len(texts[0].rows)
    starts = np.empty((count, 2 * len(texts) + 1), np.int64)
    lengths = np.empty_like(starts)
    pool: list[Array] = []
    size = 0
    for part in range(starts.shape[1]):
        if part % 2:
            text = texts[part // 2]
            pool.append(text.tokens.ids)
            starts[:, part], lengths[:, part] = size + text.starts, text.lengths
        else:
            pool.append(np.array(template.specials[part // 2], np.int32))
            starts[:, part], lengths[:, part] = size, len(pool[-1])
        size += len(pool[-1])
    chosen = ranges(starts.ravel(), lengths.ravel())
    types = None
    if template.special_types and template.text_types:
        pool_types = np.zeros(size, np.int32)
        at = 0
        for part, ids in enumerate(pool):
            pool_types[at : at + len(ids)] = (template.text_types if part % 2 else template.special_types)[part // 2]
            at += len(ids)
        types = pool_types[chosen]
    return Sequences(np.concatenate(pool)[chosen], lengths.sum(axis=1), types)


def assemble_with_prompt(
    template: Template, tokens: Sequences, frame: tuple[int | Array, int], cut: Callable[[Sequences], Windows]
) -> tuple[Sequences, Windows]:
    """The model's input for rows that open and close with this many tokens of a prompt, and their windows.

    `cut` makes windows of what lies between, and each gets the whole frame. So a row that fits is unchanged.
    """
    if not any(map(np.any, frame)):
        windows = cut(tokens)
        return assemble(template, windows), windows
    opening = np.minimum(tokens.lengths, frame[0])
    closing = np.minimum(tokens.lengths - opening, frame[1])
    inner = cut(Sequences(tokens.ids, tokens.lengths - opening - closing))
    rows = inner.rows
    parts = (
        Windows(tokens, rows, np.zeros_like(rows), opening[rows]),
        Windows(tokens, rows, opening[rows] + inner.offsets, inner.lengths),
        Windows(tokens, rows, (tokens.lengths - closing)[rows], closing[rows]),
    )
    return assemble(template.in_parts(len(parts)), *parts), inner


def weighted_mean(values: Array, windows: Array, weights: Array) -> Array:
    """For each row, the mean of its windows' values. `windows` gives each window's row, ascending."""
    if len(windows) == windows[-1] + 1:
        return values
    firsts = np.flatnonzero(np.diff(windows, prepend=-1))
    weights = np.maximum(weights, 1).astype(np.float64)[:, None]
    means: Array = np.add.reduceat(values * weights, firsts) / np.add.reduceat(weights, firsts)
    return means.astype(np.float32)
