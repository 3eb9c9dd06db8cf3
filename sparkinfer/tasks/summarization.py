"""Summaries. A text longer than the window is summarised in parts."""

from typing import Any

import numpy as np
import pyarrow as pa

from sparkinfer.models.prepared import Model
from sparkinfer.options import Options, check_value
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Columns, Encoded
from sparkinfer.tasks.generating import Generating
from sparkinfer.tasks.pieces import Cutter
from sparkinfer.tasks.windows import assemble, first_windows


class Summarization(Generating[None]):
    name = "summarization"

    def __init__(self, model: Model, options: Options, prefix: str | None = None, **generation: Any) -> None:
        super().__init__(model, options)
        check_value("prefix", prefix, str | None)
        self.require_encoder_decoder()
        declared = dict((self.card.config.get("task_specific_params") or {}).get("summarization") or {})
        own = declared.pop("prefix", None) or self.card.config.get("prefix") or ""
        self.prefix = own if prefix is None else prefix
        self.set_generation(declared, generation)

    def encode(self, columns: Columns) -> Encoded[None]:
        template, tokenizer = self.card.tokenizer.single, self.model.tokenizer
        texts, room = columns[0], self.room(template)
        tokens, owners = tokenizer.encode([self.prefix + text for text in texts]), np.arange(len(texts))
        cut = self.cut_rows(tokens.lengths, room)
        if self.long_text == "window" and (tokens.lengths > room).any():
            # Even parts: a short last one would be padded out to the minimum length with invention.
            parts = [
                [text[a:b] for a, b in Cutter(tokenizer, text, room, self.prefix).pack(even=True)]
                if length > room
                else [text]
                for text, length in zip(texts, tokens.lengths, strict=True)
            ]
            tokens = tokenizer.encode([self.prefix + part for row in parts for part in row])
            owners = owners.repeat(list(map(len, parts)))
            cut[owners[tokens.lengths > room]] = True
        return Encoded(assemble(template, first_windows(tokens, room)), owners, cut, None)

    def decode(self, encoded: Encoded[None], outputs: Array) -> pa.Array:
        parts: list[list[str]] = [[] for _ in encoded.cut]
        for row, text in zip(encoded.owners, self.generated_texts(encoded, outputs), strict=True):
            parts[row].append(text)
        return pa.array([" ".join(row) for row in parts], pa.string())
