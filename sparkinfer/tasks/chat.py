"""Users' texts inside a prompt: after a prefix, or in a chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from sparkinfer.errors import ModelError, OptionError
from sparkinfer.models.chat import render_chat
from sparkinfer.models.chat_template import ChatTemplate
from sparkinfer.models.literal_tokenizer import LiteralTokenizer, filled
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import Chat, Template
from sparkinfer.models.tokenizer import FastTokenizer
from sparkinfer.sequences import Sequences
from sparkinfer.tasks.base import Refusal

_NOT_THE_TEMPLATES = {
    *("add_special_tokens", "chat_template", "continue_final_message", "conversation", "max_length", "messages"),
    *("padding", "return_assistant_tokens_mask", "return_dict", "return_tensors", "tokenize", "truncation"),
}
"""Arguments that `apply_chat_template` keeps for itself."""


def current_chat(model: Model, system: str = "") -> Chat | None:
    """The model's chat as its template writes it today. Only the driver asks, and hands the answer on."""
    chat = model.spec.chat
    if chat is None or not (chat.dated or system):
        return chat
    return _rendered(model, chat, system)


def generation_chat(model: Model, system: str | None, options: Mapping[str, Any] | None) -> Chat | None:
    """As `current_chat`, with the user's arguments of the template, and with thinking off unless they turn it on."""
    if model.spec.chat is None:
        return None
    if taken := sorted(_NOT_THE_TEMPLATES & set(options or ())):
        raise OptionError(f"chat_options takes the chat template's own variables, and {taken[0]} is not one.")
    try:
        given = json.loads(json.dumps(options or {}))
    except TypeError as error:
        raise OptionError(f"chat_options must be JSON, so that it can be saved: {error}.") from error
    if "enable_thinking" in ChatTemplate(model.folder).source:
        given.setdefault("enable_thinking", False)
    if not (given or system):
        return current_chat(model)
    chat = _rendered(model, replace(model.spec.chat, options=model.spec.chat.options | given), system or "")
    # Not all of it need be there: a template may take switches out of it, such as /no_think.
    if system and system.split() and not any(word in chat.before + chat.after for word in system.split()):
        raise ModelError("This model's chat template leaves the system message out. Put its text into template.")
    return chat


def _rendered(model: Model, chat: Chat, system: str) -> Chat:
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
        self._encoder, self._chat = TextEncoder(model), chat
        opening, *_, closing = model.tokenizer.encode(chat.parts).lengths.tolist()
        self.frame = opening, closing
        self.template = Template([[], []])  # A chat template writes the special tokens itself.

    def encode(self, *columns: Sequence[str]) -> Sequences:
        texts = ([text.strip() for text in row] if self._chat.strips else row for row in zip(*columns, strict=True))
        return self._encoder.encode([Filled(self._chat.parts, row) for row in texts])


class Filled(NamedTuple):
    """A prompt: its author's parts, with a user's text between each two."""

    parts: Sequence[str]
    texts: Sequence[str]


class TextEncoder:
    """Tokenizes each prompt as one string, in which only the parts can spell a control token."""

    def __init__(self, model: Model) -> None:
        self._model, spec = model, model.spec.tokenizer
        # The unknown token also stands for characters that the model lacks, which are no reason to refuse a row.
        unknown = {spec.unknown_id} if spec.kind != "tokenizers" else set()
        controls = {spelling: number for spelling, number in spec.control_tokens.items() if number not in unknown}
        self._control_ids = np.array(list(controls.values()), np.int64)
        self.spellings = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")

    def encode(self, prompts: Sequence[Filled]) -> Sequences:
        tokens = self._model.tokenizer.encode([filled(*prompt) for prompt in prompts])
        rows = np.arange(len(prompts)).repeat(tokens.lengths)[np.isin(tokens.ids, self._control_ids)]
        meant = [sum(len(self.spellings.findall(part)) for part in prompt.parts) for prompt in prompts]
        rows_with_controls = np.flatnonzero(np.bincount(rows, minlength=len(prompts)) > meant).tolist()
        if not rows_with_controls:
            return tokens
        literal = _literal_tokenizer(self._model)
        if literal is None:
            cause = "The text spells a control token, which only a model with a tokenizer.json can read as text."
            raise Refusal(dict.fromkeys(rows_with_controls, cause))
        ids = tokens.tolist()
        for row in rows_with_controls:
            (ids[row],) = literal.encode_between(prompts[row].parts, [prompts[row].texts]).tolist()
        return Sequences.of(ids)


@lru_cache(maxsize=2)
def _literal_tokenizer(model: Model) -> LiteralTokenizer | None:
    if not isinstance(model.tokenizer, FastTokenizer):
        return None
    return LiteralTokenizer(model.tokenizer.backend, model.spec.tokenizer.control_tokens)
