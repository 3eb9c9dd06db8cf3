"""Users' texts inside a prompt: after a prefix, or in a chat template."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np

from sparkinfer.models.chat import render_chat
from sparkinfer.models.literal_tokenizer import LiteralTokenizer, filled
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import Chat, Template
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


def count_tokens(model: Model, text: str) -> int:
    """An empty text is counted without the tokenizer, which the driver then need not load."""
    return len(model.tokenizer.encode([text]).ids) if text else 0


class PromptEncoder(Protocol):
    """Tokenizes texts that all stand in the same prompt."""

    template: Template
    """The special tokens that go around what `encode` gives."""
    frame: tuple[int, int]
    """How many tokens the prompt has before a text, and after it."""

    def encode(self, texts: Sequence[str]) -> Sequences: ...


def prompt_encoder(model: Model, prefix: str, chat: Chat | None = None) -> PromptEncoder:
    """For the messages of `chat` or, without one, for texts that the caller has begun with `prefix`."""
    return ChatEncoder(model, chat) if chat else _PrefixEncoder(model, prefix)


class _PrefixEncoder:
    def __init__(self, model: Model, prefix: str) -> None:
        self._model = model
        self.template = model.spec.tokenizer.single
        # A space at the end of the prefix becomes part of the text's first token.
        self.frame = count_tokens(model, prefix.rstrip(" ")), 0

    def encode(self, texts: Sequence[str]) -> Sequences:
        return self._model.tokenizer.encode(texts)


class ChatEncoder:
    """Tokenizes each row as the chat's messages, in which the spelling of a control token stays text."""

    def __init__(self, model: Model, chat: Chat) -> None:
        self._model, self._chat = model, chat
        spec = model.spec.tokenizer
        # The unknown token also stands for characters that the model lacks, which are no reason to refuse a row.
        unknown = {spec.unknown_id} if spec.kind != "tokenizers" else set()
        self._control_ids = np.array(list(set(spec.control_tokens.values()) - unknown), np.int64)
        frame = model.tokenizer.encode(chat.parts)
        opening, *_, closing = frame.lengths.tolist()
        self.frame = opening, closing
        self.template = Template([[], []])  # A chat template writes the special tokens itself.
        self._template_controls = int(np.isin(frame.ids, self._control_ids).sum())

    def encode(self, *columns: Sequence[str]) -> Sequences:
        parts = self._chat.parts
        texts = [[text.strip() for text in row] if self._chat.strips else row for row in zip(*columns, strict=True)]
        tokens = self._model.tokenizer.encode([filled(parts, row) for row in texts])
        rows = np.arange(len(texts)).repeat(tokens.lengths)[np.isin(tokens.ids, self._control_ids)]
        controls_per_row = np.bincount(rows, minlength=len(texts))
        rows_with_controls = np.flatnonzero(controls_per_row > self._template_controls).tolist()
        if not rows_with_controls:
            return tokens
        literal = _literal_tokenizer(self._model)
        if literal is None:
            cause = "The text spells a control token, which only a model with a tokenizer.json can read as text."
            raise Refusal(dict.fromkeys(rows_with_controls, cause))
        ids = tokens.tolist()
        as_text = literal.encode_between(parts, [texts[row] for row in rows_with_controls])
        for row, own in zip(rows_with_controls, as_text.tolist(), strict=True):
            ids[row] = own
        return Sequences.of(ids)


@lru_cache(maxsize=2)
def _literal_tokenizer(model: Model) -> LiteralTokenizer | None:
    if not isinstance(model.tokenizer, FastTokenizer):
        return None
    return LiteralTokenizer(model.tokenizer.backend, model.spec.tokenizer.control_tokens)
