"""Named entities, with offsets into the whole text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from sparkinfer.errors import ModelError, OptionError
from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import Model
from sparkinfer.options import Options, check_value, suggest
from sparkinfer.sequences import Array, Sequences, ranges
from sparkinfer.tasks.accents import NormalizedTexts
from sparkinfer.tasks.base import Columns, Encoded, Task, list_array, softmax, top_two_gap
from sparkinfer.tasks.entity_labels import normalize_label, read_tags
from sparkinfer.tasks.name_breaks import separate_names, unwrap_names
from sparkinfer.tasks.passages import line_numbers, passages
from sparkinfer.tasks.symbols import blank_unknown_symbols
from sparkinfer.tasks.windows import Windows, assemble
from sparkinfer.tasks.words import Words, find_words

Aggregation = Literal["first", "average", "max", "simple", "none"]

_FIELDS = [
    ("word", pa.string()),
    ("entity_group", pa.string()),
    ("score", pa.float32()),
    ("start", pa.int32()),
    ("end", pa.int32()),
]
_MAX_UNSPLIT_TOKENS = 256
"""Taggers are trained on sentences. In a longer text they lose accuracy, well before their window ends."""


@dataclass(frozen=True)
class _State:
    texts: Sequence[str]
    normalized: NormalizedTexts
    words: Words
    lines: Array
    """The line of each token. A wrapped line counts as one."""
    tokens: Array
    """The texts' tokens that get a label."""
    outputs: Array
    """Which of the model's outputs labels each of them."""


class Entities(NamedTuple):
    """Those of several texts, in order."""

    rows: Array
    groups: Array
    scores: Array
    starts: Array
    ends: Array


class Ner(Task[_State]):
    name = "ner"
    output = Output.TOKEN_LOGITS
    blank: object = ()

    def __init__(
        self, model: Model, options: Options, aggregation: Aggregation = "first", ignore_labels: Sequence[str] = ("O",)
    ) -> None:
        super().__init__(model, options)
        check_value("aggregation", aggregation, Aggregation)
        self.require_offsets()
        self.aggregation = aggregation
        self.ignore_labels = ignore_labels
        self.max_unsplit_tokens = options.max_length or _MAX_UNSPLIT_TOKENS
        # The field is in the type so that `redact` can tell, even from a column's name, that entities may be missing.
        fields = [*_FIELDS, ("truncated", pa.bool_())] if self.long_text == "truncate" else _FIELDS
        self.result_type = pa.list_(pa.struct(fields))
        self.tags = read_tags(self.spec.labels)
        groups = [tag.group for tag in self.tags]
        self.group_ids = np.array([groups.index(group) for group in groups])
        self.opens = np.array([aggregation == "none" or tag.opens for tag in self.tags])
        self.closes = np.array([tag.closes for tag in self.tags])
        self.groups = np.array(self.spec.labels if aggregation == "none" else groups, object)

    @cached_property
    def ignored(self) -> Array:
        """For each of the model's labels, whether it marks no entity."""
        names = set(self.ignore_labels)
        return np.array([not names.isdisjoint({x, tag.group}) for x, tag in zip(self.groups, self.tags, strict=True)])

    @property
    def labels_every_word(self) -> bool:
        """A head that was saved without names does not tell which label is for no entity."""
        return not self.ignored.any() and all(re.fullmatch(r"LABEL_\d+", group) for group in self.groups)

    def refuse_mistakes(self) -> None:
        super().refuse_mistakes()
        if not isinstance(self.ignore_labels, list | tuple):
            raise OptionError(f"ignore_labels must be a list of labels, such as ['O'], not {self.ignore_labels!r}.")
        known = {*self.groups, *(tag.group for tag in self.tags)}
        for label in self.ignore_labels:
            # The default names "O", which a tagger of parts of speech lacks.
            if label != "O" and not (isinstance(label, str) and label in known):
                advice = suggest(normalize_label(str(label)), known)
                raise OptionError(f"ignore_labels has {label!r}, and no entity of this model is labelled so. {advice}")
        if self.ignore_labels and self.labels_every_word:
            raise ModelError(
                "This model's labels are only numbered (LABEL_0, ...), so every word would be an entity. Set id2label "
                "in its config.json, or name the label for no entity, as in ignore_labels=['LABEL_0']."
            )

    def encode(self, columns: Columns) -> Encoded[_State]:
        template, normalized = self.spec.tokenizer.single, NormalizedTexts(columns[0])
        unwrapped, room = list(map(unwrap_names, normalized.texts)), self.room(template)
        words = self._find_words(unwrapped)
        cut = self.cut_rows(words.tokens.lengths, room)
        longest = min(room, self.max_unsplit_tokens - template.size)
        rows, firsts, lengths = passages(unwrapped, words, np.where(cut, room, words.tokens.lengths), longest)
        read = ranges(firsts, lengths)
        windows, skipped, kept = overlapping_windows(
            Sequences(words.tokens.ids[read], lengths), words.begins_word[read], longest
        )
        sequences = assemble(template, windows)
        labelling = ranges(sequences.starts + len(template.specials[0]) + skipped, kept)
        state = _State(columns[0], normalized, words, line_numbers(unwrapped, words), read, labelling)
        return Encoded(sequences, rows[windows.rows], cut, state)

    def _find_words(self, texts: list[str]) -> Words:
        tokenizer = self.model.tokenizer
        words = find_words(tokenizer, texts, shown=list(map(separate_names, texts)))
        if (blanked := blank_unknown_symbols(tokenizer, texts, words)) == texts:
            return words
        return find_words(tokenizer, blanked, shown=list(map(separate_names, blanked)))

    def decode(self, encoded: Encoded[_State], outputs: Array) -> pa.Array:
        texts, found = encoded.state.texts, self.find_entities(encoded.state, outputs)
        spans = zip(found.rows.tolist(), found.starts.tolist(), found.ends.tolist(), strict=True)
        words = [texts[row][start:end] for row, start, end in spans]
        columns = [words, found.groups, found.scores, found.starts, found.ends, encoded.cut[found.rows]]
        fields = list(self.result_type.value_type)
        arrays = [pa.array(values, field.type) for values, field in zip(columns, fields, strict=False)]
        counts = np.bincount(found.rows, minlength=len(texts))
        return list_array(pa.StructArray.from_arrays(arrays, fields=fields), counts)

    def find_entities(self, state: _State, outputs: Array) -> Entities:
        words, tokens, chosen = state.words, state.tokens, state.outputs
        by_word = self.aggregation not in ("simple", "none")
        if by_word:
            tokens, chosen = tokens[words.in_word[tokens]], chosen[words.in_word[tokens]]
        if not len(tokens):
            return Entities(tokens, tokens.astype(object), tokens.astype(np.float32), tokens, tokens)
        rows = np.arange(len(words.tokens)).repeat(words.tokens.lengths)[tokens]
        new_line = np.diff(state.lines[tokens], prepend=-1) != 0

        # A unit is what gets one label: a word, or a token.
        units = np.flatnonzero(words.begins_word[tokens] | new_line) if by_word else np.arange(len(tokens))
        probabilities = self._unit_probabilities(softmax(outputs[chosen]), units)
        labels = probabilities.argmax(axis=1)
        new_group = np.diff(self.group_ids[labels], prepend=-1) != 0
        firsts = np.flatnonzero(self.opens[labels] | np.roll(self.closes[labels], 1) | new_group | new_line[units])
        scores = np.add.reduceat(probabilities.max(axis=1), firsts) / np.diff(firsts, append=len(units))

        has_characters = words.ends[tokens] > words.starts[tokens]
        starts = np.minimum.reduceat(
            np.where(has_characters, words.starts[tokens], np.iinfo(np.int32).max), units[firsts]
        )
        ends = np.maximum.reduceat(np.where(has_characters, words.ends[tokens], 0), units[firsts])
        rows, labels = rows[units[firsts]], labels[firsts]
        starts, ends = (state.normalized.original_offsets(rows, offsets) for offsets in (starts, ends))
        found = ~self.ignored[labels] & (starts < ends)
        return Entities(rows[found], self.groups[labels[found]], scores[found], starts[found], ends[found])

    def margins(self, encoded: Encoded[_State], outputs: Array) -> Array:
        state, sequences = encoded.state, encoded.sequences
        deciding = (
            state.outputs[state.words.begins_word[state.tokens]] if self.aggregation == "first" else state.outputs
        )
        gaps = np.full(len(outputs), np.inf)
        gaps[deciding] = top_two_gap(outputs[deciding])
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
