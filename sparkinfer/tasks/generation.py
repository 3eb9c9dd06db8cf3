"""Free generation from a prompt, by an encoder-decoder or a causal model."""

from functools import partial
from typing import Any

import pyarrow as pa

from sparkinfer.errors import OptionError
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import Chat
from sparkinfer.options import Options, check_value
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Columns, Encoded
from sparkinfer.tasks.chat import current_chat, prompt_encoder
from sparkinfer.tasks.text_output import TextOutputTask
from sparkinfer.tasks.windows import assemble_with_prompt, truncated

_NEW_TOKENS = 256


class Generation(TextOutputTask[None]):
    name = "generation"
    default_long_text = "truncate"
    truncates_only_right = False

    def __init__(
        self,
        model: Model,
        options: Options,
        chat: bool | None = None,
        prefix: str | None = None,
        rendered_chat: Chat | None = None,
        **generation: Any,
    ) -> None:
        super().__init__(model, options)
        check_value("chat", chat, bool | None)
        if self.long_text == "window":
            raise OptionError("A prompt cannot be cut into windows. Pass long_text='truncate' or 'error'.")
        if chat and not self.spec.chat:
            raise OptionError("This model's tokenizer has no chat template for a lone user message. Leave chat out.")
        positions = self.spec.max_positions or self.spec.window
        length = self.spec.generation.get("max_new_tokens") or min(_NEW_TOKENS, positions // 2)
        # Greedy unless the user says otherwise, so that a retried task gives the same rows.
        self.set_generation({"do_sample": False, "max_new_tokens": length}, generation)
        if self.spec.is_causal and self.spec.max_positions:
            self.window = min(self.window, positions - self.settings["max_new_tokens"])
            if self.window < 1:
                raise OptionError(f"max_new_tokens must leave room for a prompt in the model's {positions} positions.")
        self.prefix = (self.spec.config.get("prefix") or "") if prefix is None else prefix
        rendered_chat = None if chat is False else rendered_chat or current_chat(model)
        if rendered_chat:
            self.settled["rendered_chat"] = rendered_chat
        self.encoder = prompt_encoder(model, self.prefix, rendered_chat)
        self.template, self.frame = self.encoder.template, self.encoder.frame
        self.room(self.template, sum(self.frame))
        self.keeps_end = self.spec.tokenizer.truncates_left or (self.spec.is_causal and not rendered_chat)

    def encode(self, columns: Columns) -> Encoded[None]:
        tokens = self.encoder.encode([self.prefix + text for text in columns[0]])
        cut = self.cut_rows(tokens.lengths, self.room(self.template))
        keep = partial(truncated, room=self.room(self.template, sum(self.frame)), from_left=self.keeps_end)
        sequences, windows = assemble_with_prompt(self.template, tokens, self.frame, keep)
        return Encoded(sequences, windows.rows, cut, None)

    def decode(self, encoded: Encoded[None], outputs: Array) -> pa.Array:
        return pa.array(self.generated_texts(encoded, outputs), pa.string())
