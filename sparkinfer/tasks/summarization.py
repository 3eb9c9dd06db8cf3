"""Summaries. A text longer than the window is summarised in parts."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from sparkinfer.errors import OptionError
from sparkinfer.models.prepared import Model
from sparkinfer.options import Options, check_value
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Columns, Encoded
from sparkinfer.tasks.chat import prompt_encoder
from sparkinfer.tasks.declared import declared_tasks
from sparkinfer.tasks.text_output import TextOutputTask
from sparkinfer.tasks.text_splitter import TextSplitter
from sparkinfer.tasks.windows import assemble_with_prompt, truncated

_MIN_SOURCE_RATIO = 2
"""In minimum lengths of a summary. From less, T5 and BART make up facts to reach that minimum."""

_Short = dict[int, str]
"""The rows that are their own summaries."""


class Summarization(TextOutputTask[_Short]):
    name = "summarization"
    truncates_only_right = False

    def __init__(self, model: Model, options: Options, prefix: str | None = None, **generation: Any) -> None:
        super().__init__(model, options)
        check_value("prefix", prefix, str | None)
        self.require_encoder_decoder()
        declared = declared_tasks(self.spec.config).get("summarization", {})
        own = declared.pop("prefix", self.spec.config.get("prefix") or "")
        self.lacks_prefix = prefix is None and own is None
        self.prefix = (own or "") if prefix is None else prefix
        self.frame = prompt_encoder(model, self.prefix).frame
        self.set_generation(declared, generation)
        minimum = self.settings.get("min_new_tokens") or self.settings.get("min_length") or 0
        self.shortest = _MIN_SOURCE_RATIO * minimum

    def refuse_mistakes(self) -> None:
        if self.lacks_prefix:
            raise OptionError(
                "This model's configuration has no prefix for summaries. Pass prefix= with the instruction that it "
                "was trained on, such as 'summarize: ', or prefix='' if it needs none."
            )

    def encode(self, columns: Columns) -> Encoded[_Short]:
        template, tokenizer = self.spec.tokenizer.single, self.model.tokenizer
        texts, room = columns[0], self.room(template)
        tokens = tokenizer.encode([self.prefix + text for text in texts])
        owners = np.arange(len(texts))
        cut = self.cut_rows(tokens.lengths, room)
        is_short = tokens.lengths - self.frame[0] < self.shortest
        if self.long_text == "window" and (tokens.lengths > room).any():
            # Even parts: a short last one would be padded out to the minimum length with invention.
            parts = [
                [text[a:b] for a, b in TextSplitter(tokenizer, text, room, self.prefix).pack(even=True)]
                if length > room and not short
                else [text]
                for text, length, short in zip(texts, tokens.lengths, is_short, strict=True)
            ]
            texts = [part for row in parts for part in row]
            owners = owners.repeat([len(row) for row in parts])
            tokens = tokenizer.encode([self.prefix + text for text in texts])
            cut[owners[tokens.lengths > room]] = True
        cut &= ~is_short
        asked = np.flatnonzero(~is_short[owners])
        keep = partial(truncated, room=self.room(template, self.frame[0]), from_left=self.spec.tokenizer.truncates_left)
        sequences, _ = assemble_with_prompt(template, tokens.take(asked), self.frame, keep)
        short_rows = {row: columns[0][row].strip() for row in np.flatnonzero(is_short).tolist()}
        return Encoded(sequences, owners[asked], cut, short_rows)

    def decode(self, encoded: Encoded[_Short], outputs: Array) -> pa.Array:
        parts = [[encoded.state[row]] if row in encoded.state else [] for row in range(len(encoded.cut))]
        for row, text in zip(encoded.owners, self.generated_texts(encoded, outputs), strict=True):
            parts[row].append(text)
        return pa.array([" ".join(row) for row in parts], pa.string())

    def known_good(self, width: int) -> Columns:
        return [["a " * self.shortest + "a"]]
