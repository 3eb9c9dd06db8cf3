"""Users' texts inside a chat template."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from sparkinfer.models.chat import render_chat
from sparkinfer.models.literal_tokenizer import LiteralTokenizer
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import Chat
from sparkinfer.models.tokenizer import FastTokenizer
from sparkinfer.sequences import Sequences
from sparkinfer.tasks.base import Refusal


def current_chat(model: Model, system: str = "") -> Chat | None:
    """The model's chat as its template writes it today. Only the driver asks, and hands the answer on."""
    chat = model.spec.chat
    if chat is None or not (chat.dated or system):
        return chat
    from sparkinfer.models.loading import load_auto_tokenizer  # Imports transformers, which takes seconds.

    return render_chat(load_auto_tokenizer(model.folder, model.trust_remote_code), chat, system)


class ChatEncoder:
    """Tokenizes each text as a user's message, in which the spelling of a control token stays text."""

    def __init__(self, model: Model, chat: Chat) -> None:
        self._model, self._chat = model, chat
        spec = model.spec.tokenizer
        # The unknown token also stands for characters that the model lacks, which are no reason to refuse a row.
        unknown = {spec.unknown_id} if spec.kind != "tokenizers" else set()
        self._control_ids = np.array(list(set(spec.control_tokens.values()) - unknown), np.int64)
        frame = model.tokenizer.encode([chat.before, chat.after])
        self.opening, self.closing = frame.lengths.tolist()
        """The template's tokens before a text, and after it."""
        self._own_controls = int(np.isin(frame.ids, self._control_ids).sum())

    def encode(self, texts: Sequence[str]) -> Sequences:
        before, after = self._chat.before, self._chat.after
        texts = [text.strip() for text in texts] if self._chat.strips else texts
        tokens = self._model.tokenizer.encode([before + text + after for text in texts])
        rows = np.arange(len(texts)).repeat(tokens.lengths)[np.isin(tokens.ids, self._control_ids)]
        spelling = np.flatnonzero(np.bincount(rows, minlength=len(texts)) > self._own_controls).tolist()
        if not spelling:
            return tokens
        literal = _literal_tokenizer(self._model)
        if literal is None:
            cause = "The text spells a control token, which only a model with a tokenizer.json can read as text."
            raise Refusal(dict.fromkeys(spelling, cause))
        ids = tokens.tolist()
        as_text = literal.encode_between(before, [texts[row] for row in spelling], after)
        for row, own in zip(spelling, as_text.tolist(), strict=True):
            ids[row] = own
        return Sequences.of(ids)


@lru_cache(maxsize=2)
def _literal_tokenizer(model: Model) -> LiteralTokenizer | None:
    if not isinstance(model.tokenizer, FastTokenizer):
        return None
    return LiteralTokenizer(model.tokenizer.backend, model.spec.tokenizer.control_tokens)
