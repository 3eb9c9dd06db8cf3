"""Named entities, with offsets into the whole text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from sparkinfer.models.prepared import Model
from sparkinfer.options import Options, check_value
from sparkinfer.sequences import Array, Sequences, ranges
from sparkinfer.tasks.base import Columns, Encoded, Task, lead, list_array, softmax
from sparkinfer.tasks.windows import Windows, assemble, first_windows
from sparkinfer.tasks.words import Words, find_words

Aggregation = Literal["first", "average", "max", "simple", "none"]

_ENTITY = pa.struct(
    [
        ("word", pa.string()),
        ("entity_group", pa.string()),
        ("score", pa.float32()),
        ("start", pa.int32()),
        ("end", pa.int32()),
    ]
)


@dataclass(frozen=True)
class _State:
    texts: Sequence[str]
    words: Words
    tokens: Array
    """The texts' tokens that get a label."""
    outputs: Array
    """Which of the model's outputs labels each of them."""


class Ner(Task[_State]):
    name = "ner"
    head = "token"
    result_type = pa.list_(_ENTITY)
    blank = ()

    def __init__(
        self, model: Model, options: Options, aggregation: Aggregation = "first", ignore_labels: Sequence[str] = ("O",)
    ) -> None:
        super().__init__(model, options)
        check_value("aggregation", aggregation, Aggregation)
        self.require_offsets()
        self.ignored = list(ignore_labels)
        self.aggregation = aggregation
        labels = self.card.labels
        tags = [label[2:] if label.startswith(("B-", "I-")) else label for label in labels]
        self.tags = np.array([tags.index(tag) for tag in tags])
        self.opens = np.array([aggregation == "none" or label.startswith("B-") for label in labels])
        self.groups = np.array(labels if aggregation == "none" else [x.split("-", 1)[-1] for x in labels], object)

    def encode(self, columns: Columns) -> Encoded[_State]:
        template, tokenizer = self.card.tokenizer.single, self.model.tokenizer
        words, room = find_words(tokenizer, columns[0]), self.room(template)
        cut = self.cut_rows(words.tokens.lengths, room)
        if self.long_text == "window":
            windows, skipped, kept = overlapping_windows(words.tokens, words.begins_word, room)
        else:
            windows = first_windows(words.tokens, room)
            skipped, kept = windows.offsets, windows.lengths
        sequences = assemble(template, windows)
        tokens = ranges(windows.starts + skipped, kept)
        outputs = ranges(sequences.starts + len(template.specials[0]) + skipped, kept)
        return Encoded(sequences, windows.rows, cut, _State(columns[0], words, tokens, outputs))

    def decode(self, encoded: Encoded[_State], outputs: Array) -> pa.Array:
        state, words = encoded.state, encoded.state.words
        tokens, chosen = state.tokens, state.outputs
        by_word = self.aggregation not in ("simple", "none")
        if by_word:
            tokens, chosen = tokens[words.in_word[tokens]], chosen[words.in_word[tokens]]
        if not len(tokens):
            return pa.array([[]] * len(state.texts), self.result_type)
        rows = np.arange(len(state.texts)).repeat(words.tokens.lengths)[tokens]
        new_row = np.diff(rows, prepend=-1) != 0

        # A unit is what gets one label: a word, or a token.
        units = np.flatnonzero(words.begins_word[tokens] | new_row) if by_word else np.arange(len(tokens))
        probabilities = self._unit_probabilities(softmax(outputs[chosen]), units)
        labels = probabilities.argmax(axis=1)
        firsts = np.flatnonzero(self.opens[labels] | new_row[units] | (np.diff(self.tags[labels], prepend=-1) != 0))
        scores = np.add.reduceat(probabilities.max(axis=1), firsts) / np.diff(firsts, append=len(units))

        solid = words.ends[tokens] > words.starts[tokens]
        starts = np.minimum.reduceat(np.where(solid, words.starts[tokens], np.iinfo(np.int32).max), units[firsts])
        ends = np.maximum.reduceat(np.where(solid, words.ends[tokens], 0), units[firsts])
        groups = self.groups[labels[firsts]]
        found = ~np.isin(groups, self.ignored) & (starts < ends)
        rows, starts, ends = rows[units[firsts]][found], starts[found], ends[found]
        spans = zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True)
        fields = [[state.texts[row][s:e] for row, s, e in spans], groups[found], scores[found], starts, ends]
        entities = pa.StructArray.from_arrays(
            [pa.array(values, field.type) for values, field in zip(fields, _ENTITY, strict=True)], fields=list(_ENTITY)
        )
        return list_array(entities, np.bincount(rows, minlength=len(state.texts)))

    def margins(self, encoded: Encoded[_State], outputs: Array) -> Array:
        state, sequences = encoded.state, encoded.sequences
        deciding = (
            state.outputs[state.words.begins_word[state.tokens]] if self.aggregation == "first" else state.outputs
        )
        gaps = np.full(len(outputs), np.inf)
        gaps[deciding] = lead(outputs[deciding])
        return np.minimum.reduceat(gaps, sequences.starts)

    def _unit_probabilities(self, probabilities: Array, units: Array) -> Array:
        sizes = np.diff(units, append=len(probabilities))
        if self.aggregation == "average":
            means: Array = np.add.reduceat(probabilities, units) / sizes[:, None]
            return means
        if self.aggregation == "max":
            units = np.lexsort((-probabilities.max(axis=1), units.repeat(sizes)))[units]
        chosen: Array = probabilities[units]
        return chosen


def overlapping_windows(tokens: Sequences, begins_word: Array, room: int) -> tuple[Windows, Array, Array]:
    """Windows that overlap by a quarter or more, and the stretch of each whose labels count.

    A stretch is given as the tokens skipped and the tokens kept. The stretches hold every token once, and
    meet at the start of the word in the middle of each overlap.
    """
    overlap = room // 4
    spans: list[tuple[int, int, int, int, int]] = []
    for row, (origin, length) in enumerate(zip(tokens.starts.tolist(), tokens.lengths.tolist(), strict=True)):
        start = labelled = 0
        while start + room < length:
            begins = begins_word[origin : origin + length]
            following = _word_start(begins, start + room - overlap, max(labelled, start + room // 2))
            handover = _word_start(begins, (following + start + room) // 2, following)
            spans.append((row, start, room, labelled - start, handover - labelled))
            start, labelled = following, handover
        spans.append((row, start, length - start, labelled - start, length - labelled))
    rows, offsets, lengths, skipped, kept = np.array(spans).T
    return Windows(tokens, rows, offsets, lengths), skipped, kept


def _word_start(begins_word: Array, at: int, after: int) -> int:
    """The last start of a word in (after, at], or `at` itself inside a word longer than that."""
    found = np.flatnonzero(begins_word[after + 1 : at + 1])
    return after + 1 + int(found[-1]) if len(found) else at
