"""Sentence embeddings, as sentence-transformers makes them."""

import re
from functools import partial

import numpy as np
import pyarrow as pa

from sparkinfer.errors import OptionError
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import Chat
from sparkinfer.options import Options, check_value
from sparkinfer.sequences import Array, Sequences
from sparkinfer.tasks.base import Columns, Encoded
from sparkinfer.tasks.chat import current_chat, prompt_encoder
from sparkinfer.tasks.declared import refuse_unsupported
from sparkinfer.tasks.vectors import PoolingMode, VectorTask
from sparkinfer.tasks.windows import assemble_with_prompt, weighted_mean

_BARE_WORD = re.compile(r"[A-Za-z]\w*([.-]\w+)*", re.ASCII)


class Embedding(VectorTask[Array]):
    """The state is each window's weight."""

    name = "embedding"
    default_long_text = "truncate"
    truncates_only_right = False

    def __init__(
        self,
        model: Model,
        options: Options,
        prompt: str | None = None,
        rendered_chat: Chat | None = None,
        normalize: bool | None = None,
        dimensions: int | None = None,
        pooling: PoolingMode | None = None,
    ) -> None:
        super().__init__(model, options, normalize, dimensions, pooling)
        check_value("prompt", prompt, str | None)
        self.is_undeclared = prompt is not None and prompt not in self.pooling.prompts
        self.prompt = self.pooling.default_prompt if prompt is None else self.pooling.prompts.get(prompt, prompt)
        chat = rendered_chat or current_chat(self.model, system=self.prompt)
        self.prefix = "" if chat else self.prompt  # A chat has the prompt as its system message.
        self.encoder = prompt_encoder(self.model, self._cased(self.prefix.strip()), chat)
        self.template, self.frame = self.encoder.template, self.encoder.frame
        if chat:
            self.settled["rendered_chat"] = chat
        if self.prefix and not self.pooling.include_prompt:
            self.settings["unpooled_tokens"] = len(self.template.specials[0]) + self.frame[0]
        self.room(self.template, sum(self.frame))
        if self.long_text != "window" and self.spec.tokenizer.truncates_left:
            self.frame = 0, 0  # As in the reference, the prompt is the first to go.

    def refuse_mistakes(self) -> None:
        refuse_unsupported(self.pooling)
        if self.is_undeclared and _BARE_WORD.fullmatch(self.prompt):
            declared = ", ".join(map(repr, self.pooling.prompts)) or "none"
            raise OptionError(
                f"{self.prompt!r} is not the name of a prompt of this model, which declares {declared}. To put text "
                f"before each row, pass it with its separator, as in prompt='{self.prompt}: '."
            )

    def encode(self, columns: Columns) -> Encoded[Array]:
        texts = [self._cased(self.prefix + text) for text in columns[0]]
        clipped = np.zeros(len(texts), bool)
        if self.pooling.characters_a_token and self.long_text == "truncate":
            most = self.window * self.pooling.characters_a_token
            texts, clipped = [text[:most] for text in texts], np.array([len(text) > most for text in texts])
        tokens = self.encoder.encode(texts)
        cut = self.cut_rows(tokens.lengths, self.room(self.template)) | clipped
        cut_windows = partial(self.windows, room=self.room(self.template, sum(self.frame)))
        sequences, windows = assemble_with_prompt(self.template, tokens, self.frame, cut_windows)
        if self.spec.pads_to_window:
            padded = sequences.padded(self.spec.pad_id, self.spec.window)["input_ids"]
            sequences = Sequences(padded.ravel().astype(np.int32), np.full(len(padded), self.spec.window))
        return Encoded(sequences, windows.rows, cut, windows.lengths)

    def decode(self, encoded: Encoded[Array], outputs: Array) -> pa.Array:
        vectors = weighted_mean(outputs, encoded.owners, encoded.state)
        return self.finish(vectors, averaged=len(vectors) < len(outputs))

    def _cased(self, text: str) -> str:
        return text.lower() if self.pooling.lower_case else text
