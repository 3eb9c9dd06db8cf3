"""How well a document answers a query, as sentence-transformers' CrossEncoder scores it."""

from functools import partial

import numpy as np
import pyarrow as pa

from sparkinfer.errors import ModelError
from sparkinfer.models.json_files import read_json
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import Chat
from sparkinfer.options import Options
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Columns, Encoded
from sparkinfer.tasks.chat import ChatEncoder, current_chat
from sparkinfer.tasks.classification import Classification, Function
from sparkinfer.tasks.declared import refuse_unsupported
from sparkinfer.tasks.windows import all_windows, assemble_with_prompt, first_windows

_FUNCTIONS: dict[str, Function] = {"Sigmoid": "sigmoid", "Identity": "none"}


class Rerank(Classification):
    name = "rerank"
    default_long_text = "truncate"

    def __init__(self, model: Model, options: Options, rendered_chat: Chat | None = None) -> None:
        config, file = model.spec.config, model.folder / "config_sentence_transformers.json"
        declared = (
            read_json(file).get("activation_fn")
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
            or "Sigmoid"
        ).rpartition(".")[2]
        if len(model.spec.labels) != 1 or declared not in _FUNCTIONS:
            raise ModelError(
                f"A reranker gives one score, raw or through a sigmoid. This model gives {len(model.spec.labels)}, "
                f"through {declared}. Use classification_udf on the pair instead."
            )
        super().__init__(model, options, function_to_apply=_FUNCTIONS[declared])
        self.signatures = (("query", "document"),)
        self.result_type = pa.float32()
        assert self.spec.pooling is not None
        self.declared = self.spec.pooling
        self.chat = rendered_chat or current_chat(model, system=self.declared.default_prompt)
        if self.chat:
            self.settled["rendered_chat"] = self.chat
            self.chat_encoder = ChatEncoder(model, self.chat)
            self.room(self.chat_encoder.template, sum(self.chat_encoder.frame))

    def refuse_mistakes(self) -> None:
        refuse_unsupported(self.declared)

    def encode(self, columns: Columns) -> Encoded[Array]:
        if (prompt := self.declared.default_prompt) and not self.chat:
            columns = [[prompt + query for query in columns[0]], columns[1]]
        if self.declared.lower_case:
            columns = [[text.lower() for text in column] for column in columns]
        return self._encode_chats(self.chat, columns) if self.chat else super().encode(columns)

    def _encode_chats(self, chat: Chat, columns: Columns) -> Encoded[Array]:
        """However a pair is cut, the template's end stays: the score is read there."""
        tokens = self.chat_encoder.encode(*columns)
        cut = self.cut_rows(tokens.lengths, self.window)
        _, closing = self.chat_encoder.frame
        room = self.window - closing
        opening = np.zeros_like(tokens.lengths)
        if self.long_text == "window":  # Each window repeats the query, which may take three quarters of it.
            queries = self.model.tokenizer.encode([f"{chat.before}{query}{chat.between}" for query in columns[0]])
            opening = np.minimum(queries.lengths, room - max(room // 4, 1))
        cut_windows = partial(all_windows if self.long_text == "window" else first_windows, room=room - opening)
        sequences, windows = assemble_with_prompt(self.chat_encoder.template, tokens, (opening, closing), cut_windows)
        return Encoded(sequences, windows.rows, cut, windows.lengths)

    def decode(self, encoded: Encoded[Array], outputs: Array) -> pa.Array:
        """A document in windows is as relevant as its best one."""
        firsts = np.flatnonzero(np.diff(encoded.owners, prepend=-1))
        return pa.array(np.maximum.reduceat(self.scores(outputs)[:, 0], firsts))
