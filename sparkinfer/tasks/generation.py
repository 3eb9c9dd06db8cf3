"""Free generation from a prompt, by an encoder-decoder or a causal model."""

from typing import Any

import numpy as np
import pyarrow as pa

from sparkinfer.errors import OptionError
from sparkinfer.models.card import Template
from sparkinfer.models.prepared import Model
from sparkinfer.options import Options, check_value
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Columns, Encoded
from sparkinfer.tasks.generating import Generating
from sparkinfer.tasks.windows import Windows, assemble, first_windows

_NEW_TOKENS = 256


class Generation(Generating[None]):
    name = "generation"
    default_long_text = "truncate"

    def __init__(self, model: Model, options: Options, chat: bool | None = None, **generation: Any) -> None:
        super().__init__(model, options)
        check_value("chat", chat, bool | None)
        if self.long_text == "window":
            raise OptionError("A prompt cannot be cut into windows. Pass long_text='truncate' or 'error'.")
        if chat and not self.card.chat:
            raise OptionError("This model's tokenizer has no chat template for a lone user message. Leave chat out.")
        self.chat = None if chat is False else self.card.chat
        positions = self.card.max_positions or self.card.window
        length = self.card.generation.get("max_new_tokens") or min(_NEW_TOKENS, positions // 2)
        # Greedy unless the user says otherwise, so that a retried task gives the same rows.
        self.set_generation({"do_sample": False, "max_new_tokens": length}, generation)
        if self.card.is_causal and self.card.max_positions:
            self.window = min(self.window, positions - self.settings["max_new_tokens"])
            if self.window < 1:
                raise OptionError(f"max_new_tokens must leave room for a prompt in the model's {positions} positions.")
        self.template = self.card.tokenizer.single
        if self.chat:
            # The chat's own tokens are in its text.
            before, after = model.tokenizer.encode([self.chat.before, self.chat.after]).tolist()
            self.template, self.closing = Template([[], []]), len(after)
            self.room(self.template, len(before + after))

    def encode(self, columns: Columns) -> Encoded[None]:
        texts = [self.chat.around(text) for text in columns[0]] if self.chat else columns[0]
        tokens, room = self.model.tokenizer.encode(texts), self.room(self.template)
        cut = self.cut_rows(tokens.lengths, room)
        # A chat keeps its closing tokens, and a text to be continued keeps its end.
        tail = self.closing if self.chat else room * self.card.is_causal
        head = first_windows(tokens, np.where(cut, room - tail, room))
        end = Windows(tokens, head.rows, tokens.lengths - tail * cut, tail * cut)
        before, after = self.template.specials
        return Encoded(assemble(Template([before, [], after]), head, end), head.rows, cut, None)

    def decode(self, encoded: Encoded[None], outputs: Array) -> pa.Array:
        return pa.array(self.generated_texts(encoded, outputs), pa.string())
