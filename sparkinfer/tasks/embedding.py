"""Sentence embeddings, as sentence-transformers makes them."""

import numpy as np
import pyarrow as pa

from sparkinfer.models.prepared import Model
from sparkinfer.options import Options, check_value
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Columns, Encoded, Task, list_array
from sparkinfer.tasks.windows import all_windows, assemble, first_windows, weighted_mean


class Embedding(Task[Array]):
    """The state is each window's weight."""

    name = "embedding"
    head = "embedding"
    default_long_text = "truncate"
    result_type = pa.list_(pa.float32())

    def __init__(self, model: Model, options: Options, prompt: str | None = None) -> None:
        super().__init__(model, options)
        check_value("prompt", prompt, str | None)
        assert self.card.pooling is not None
        self.pooling = self.card.pooling
        self.prompt = self.pooling.default_prompt if prompt is None else self.pooling.prompts.get(prompt, prompt)
        self.prompt_ids: list[int] = []
        if self.prompt:
            template = self.card.tokenizer.single
            self.prompt_ids = model.tokenizer.encode([self._cased(self.prompt.strip())]).ids.tolist()
            self.room(template, len(self.prompt_ids))
            if not self.pooling.include_prompt:
                self.settings["unpooled_tokens"] = len(template.specials[0]) + len(self.prompt_ids)

    def encode(self, columns: Columns) -> Encoded[Array]:
        template = self.card.tokenizer.single
        if self.long_text == "window":
            # Every window needs the prompt, so it is tokenized apart from the text.
            template = template.with_prefix(self.prompt_ids)
            tokens = self.model.tokenizer.encode([self._cased(text) for text in columns[0]])
            windows = all_windows(tokens, self.room(template))
        else:
            tokens = self.model.tokenizer.encode([self._cased(self.prompt + text) for text in columns[0]])
            windows = first_windows(tokens, self.room(template))
        cut = self.cut_rows(tokens.lengths, self.room(template))
        return Encoded(assemble(template, windows), windows.rows, cut, windows.lengths)

    def decode(self, encoded: Encoded[Array], outputs: Array) -> pa.Array:
        vectors = weighted_mean(outputs, encoded.owners, encoded.state)
        if len(vectors) < len(outputs) and self.pooling.steps[-1:] == ["normalize"]:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        vectors = vectors[:, : self.pooling.dimensions]
        return list_array(pa.array(vectors.ravel()), np.full(len(vectors), vectors.shape[1]))

    def _cased(self, text: str) -> str:
        return text.lower() if self.pooling.lower_case else text
