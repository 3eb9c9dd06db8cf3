"""Masks a model's entities, and the personal data that patterns find."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import regex

from sparkinfer.errors import ModelError, OptionError
from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import NO_MODEL, Model
from sparkinfer.options import Options
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Columns, Encoded, Task
from sparkinfer.tasks.entity_labels import normalize_label, parse_labels, refuse_unknown
from sparkinfer.tasks.line_wraps import LINE_BREAKS
from sparkinfer.tasks.ner import Aggregation, Ner
from sparkinfer.tasks.patterns.search import LABELS, WRAP, Found, find_values
from sparkinfer.tasks.rewritten_text import RewrittenText
from sparkinfer.tasks.symbols import blank_symbols
from sparkinfer.tasks.unescaping import unescape
from sparkinfer.tasks.words import LETTER

# O'Brien and Smith-Jones are one word each. The ends of "Anna's" and "London-based" are not part of the name.
_JOINER = rf"['’´`-](?=\p{{Lu}})|[-\u2010\xad]{WRAP}|[\xad\u200c\u200d\u2060]"
_WORD = regex.compile(rf"{LETTER}++(?:(?:{_JOINER}){LETTER}++)*+", regex.V1)
_AFTER_AN_INITIAL = regex.compile(r"(?<=\b\p{Lu}\.?)\.? ?")
_PART_OF_A_LINE = regex.compile(rf"[^\s>](?:[^{LINE_BREAKS}]*\S)?")


class _State(NamedTuple):
    texts: list[RewrittenText]
    tagging: Encoded[Any] | None


class Redaction(Task[_State]):
    """`aggregation` and `ignore_labels` are there for a pipeline that has them."""

    name = "redaction"
    output = Output.TOKEN_LOGITS
    model_is_optional = True
    default_on_error = "null"
    result_type = pa.string()

    def __init__(
        self,
        model: Model,
        options: Options,
        labels: Sequence[str] | str | None = None,
        aggregation: Aggregation = "first",
        ignore_labels: Sequence[str] = (),
    ) -> None:
        super().__init__(model, options)
        if self.long_text == "truncate":
            raise OptionError("long_text='truncate' would leave the end of a long text unmasked. Leave it out.")
        self.tagger, groups = None, list(LABELS)
        if model is not NO_MODEL:
            self.tagger = Ner(model, options, "simple" if aggregation == "none" else aggregation, ["O", *ignore_labels])
            groups += list(self.tagger.groups[~self.tagger.ignored])
        self.masks_all = labels is None
        wanted = list(map(normalize_label, groups)) if labels is None else parse_labels(labels)
        if not self.tagger and (others := [name for name in wanted if name not in LABELS]):
            raise OptionError(
                f"Only {', '.join(LABELS)} are found without a model. {others[0]!r} needs a model that tags it, "
                "such as dslim/bert-base-NER."
            )
        refuse_unknown(wanted, groups)
        self.masked = {group for group in groups if normalize_label(group) in wanted}

    def refuse_mistakes(self) -> None:
        if self.tagger and self.tagger.labels_every_word and self.masks_all:
            raise ModelError(
                "This model's labels are only numbered (LABEL_0, ...), so every word would be masked. Set id2label "
                "in its config.json, or name those to mask, as in labels=['LABEL_1', 'EMAIL']."
            )

    def text_columns(self, columns: Columns) -> Columns:
        """Blank text stays as it is, with its line breaks."""
        return []

    def encode(self, columns: Columns) -> Encoded[_State]:
        texts = list(map(unescape, columns[0]))
        if not self.tagger:
            return Encoded.without_model(len(texts), _State(texts, None))
        self.tagger.window = self.window  # An engine may have lowered it.
        tagging = self.tagger.encode([[blank_symbols(text.text) for text in texts]])
        return Encoded(tagging.sequences, tagging.owners, tagging.cut, _State(texts, tagging))

    def decode(self, encoded: Encoded[_State], outputs: Array) -> pa.Array:
        texts, tagging = encoded.state
        entities: list[list[Found]] = [[] for _ in texts]
        if self.tagger and tagging:
            found = self.tagger.find_entities(tagging.state, outputs)
            for row, *entity in zip(found.rows, found.starts.tolist(), found.ends.tolist(), found.groups, strict=True):
                entities[row].append(Found(*entity))
        masked = []
        for text, own in zip(texts, entities, strict=True):
            spans = _whole_words(text.text, self._wanted(own)) + self._wanted(find_values(text.text))
            masked.append(_mask(text, spans))
        return pa.array(masked, self.result_type)

    def margins(self, encoded: Encoded[_State], outputs: Array) -> Array:
        assert self.tagger and encoded.state.tagging
        return self.tagger.margins(encoded.state.tagging, outputs)

    def _wanted(self, spans: list[Found]) -> list[Found]:
        return [span for span in spans if span.label in self.masked]


def _whole_words(text: str, entities: list[Found]) -> list[Found]:
    """Each entity, widened to the words that it touches. Two that share a word, or are one name, become one."""
    words = [word.span() for word in _WORD.finditer(blank_symbols(text))] if entities else []
    starts, ends = [start for start, _ in words], [end for _, end in words]
    widened: list[Found] = []
    for start, end, label in entities:
        first, last = bisect_right(ends, start), bisect_left(starts, end) - 1
        if first <= last:
            start, end = min(start, starts[first]), max(end, ends[last])
        if widened and _continues_entity(text, widened[-1], Found(start, end, label)):
            widened[-1] = widened[-1]._replace(end=end)
        else:
            widened.append(Found(start, end, label))
    return widened


def _continues_entity(text: str, before: Found, after: Found) -> bool:
    """Models often begin a new entity within "J. R. Smith"."""
    if after.start < before.end:
        return True
    is_next = after.start == before.end or bool(_AFTER_AN_INITIAL.fullmatch(text, before.end, after.start))
    return is_next and after.label == before.label


def _mask(text: RewrittenText, spans: list[Found]) -> str:
    """The text as given, with the spans of its rewritten form masked."""
    if not spans:
        return text.given
    pieces = list(_pieces(text.text, spans))
    edges = [offset for piece in pieces for offset in (piece.start, piece.end)]
    bounds = text.original_offsets([0, *edges, len(text.text)])
    kept = [text.given[start:end] for start, end in bounds.reshape(-1, 2).tolist()]
    return "".join(f"{before}[{piece.label}]" for before, piece in zip(kept, pieces, strict=False)) + kept[-1]


def _pieces(text: str, spans: list[Found]) -> Iterator[Found]:
    """The spans in order, each cut at its line breaks. Where they overlap, the later one gives the label."""
    owners = np.full(len(text), -1, np.int32)
    for i, span in enumerate(spans):
        owners[span.start : span.end] = i
    for start, end in pairwise([0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(text)]):
        if owners[start] >= 0:
            label = spans[owners[start]].label
            yield from (Found(*part.span(), label) for part in _PART_OF_A_LINE.finditer(text, start, end))
