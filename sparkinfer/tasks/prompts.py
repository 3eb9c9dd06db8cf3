"""Prompts that are made of a row's values: a template's fields, or the messages of a conversation."""

import json
import re
import secrets
import string
from bisect import bisect_right
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from sparkinfer.errors import OptionError, RowError
from sparkinfer.models.chat_template import ChatTemplate
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import Chat
from sparkinfer.models.tokenizer import FastTokenizer
from sparkinfer.tasks.chat import Filled, TextEncoder

_FIELD = re.compile(r"[^\W\d][\w .-]*")


class Prompt(NamedTuple):
    """One row's."""

    values: Sequence[str]
    """What may be cut."""
    fill: Callable[[Sequence[str]], Filled]


class PromptTemplate:
    """A text with `{fields}`, between an opening and a closing, and perhaps as a chat's message."""

    def __init__(self, template: str, opening: str, chat: Chat | None) -> None:
        self._chat = chat or Chat({})
        self._literals, names = [opening], []
        advice = "Write a field as {name}, and a brace that is text as {{ or }}."
        try:
            parsed = list(string.Formatter().parse(template))
        except ValueError as error:
            raise OptionError(f"template has a lone brace. {advice}") from error
        for literal, name, layout, conversion in parsed:
            self._literals[-1] += literal
            if name is not None:
                if layout or conversion or not _FIELD.fullmatch(name):
                    raise OptionError(f"template has braces around something that is not a field's name. {advice}")
                names.append(name)
                self._literals.append("")
        if not names:
            raise OptionError(f"template has no field, so every row would have the same prompt. {advice}")
        self.fields = tuple(dict.fromkeys(names))
        self._order = list(map(self.fields.index, names))

    def fill(self, values: Sequence[str]) -> Filled:
        pieces = [""] * (2 * len(self._literals) - 1)
        pieces[::2], pieces[1::2] = self._literals, [values[field] for field in self._order]
        if self._chat.strips:
            for places, strip in ((range(len(pieces)), str.lstrip), (range(len(pieces))[::-1], str.rstrip)):
                for place in places:
                    pieces[place] = strip(pieces[place])
                    if pieces[place]:
                        break
        pieces[0] = self._chat.before + pieces[0]
        pieces[-1] += self._chat.after
        return Filled(pieces[::2], pieces[1::2])


class Conversation(str):
    """Messages as JSON text, so that the runner can compare and measure them as it does any text."""

    __slots__ = ()

    @classmethod
    def of(cls, messages: Sequence[Any]) -> "Conversation":
        own = [{name: (message or {}).get(name) for name in ("role", "content")} for message in messages]
        return cls(json.dumps(own, ensure_ascii=False, separators=(",", ":")))

    def column(self, name: str) -> list[Any]:
        return [message[name] for message in json.loads(self)]


class Conversations:
    def __init__(self, model: Model, chat: Chat, system: str | None, now: datetime) -> None:
        self._template, self._chat, self._system, self._now = ChatTemplate(model.folder), chat, system, now
        self._spellings, self._mark = TextEncoder(model).spellings, secrets.token_hex(8)

    def prompt(self, conversation: Conversation) -> Prompt:
        roles, contents = conversation.column("role"), conversation.column("content")
        if not all(isinstance(value, str) for value in (*roles, *contents)):
            raise RowError("A message of the conversation has a null role or content.")
        return Prompt(contents, partial(self._fill, roles))

    def _fill(self, roles: Sequence[str], contents: Sequence[str]) -> Filled:
        """The template sees the real texts, since it may trim them or read them. Only control tokens are hidden."""
        hide = partial(self._spellings.sub, lambda found: f"{self._mark}{found[0].encode().hex()}{self._mark}")
        messages = list(zip(map(hide, roles), map(hide, contents), strict=True))
        if self._system and roles[0] != "system":
            messages.insert(0, ("system", self._system))
        typed = self._chat.typed_content
        given = [{"role": role, "content": [{"type": "text", "text": t}] if typed else t} for role, t in messages]
        try:
            pieces = self._template.render(given, self._chat.options, self._now).split(self._mark)
            return Filled(pieces[::2], [bytes.fromhex(piece).decode() for piece in pieces[1::2]])
        except Exception:  # A template raises whatever its author chose, and may quote the text.
            raise RowError("The model's chat template refuses the conversation. Check its roles' order.") from None


def shortened(model: Model, prompt: Prompt, room: int, keeps_end: bool) -> list[int]:
    """The tokens of a prompt that is too long. Its longest values are cut, all to one length, until it fits."""
    encoder, cutters = TextEncoder(model), [_cutter(model, value, keeps_end) for value in prompt.values]

    def tokens(length: int) -> list[int]:
        return encoder.encode([prompt.fill([cut(length) for cut in cutters])]).tolist()[0]

    longest = bisect_right(range(1, room + 1), room, key=lambda length: len(tokens(length)))
    if not longest:
        raise RowError(f"The prompt has over {room} tokens even with its values cut. Raise max_length.")
    return tokens(longest)


def _cutter(model: Model, text: str, keeps_end: bool) -> Callable[[int], str]:
    """From a count of tokens to that much of the text."""
    if isinstance(model.tokenizer, FastTokenizer):
        starts = model.tokenizer.encode_with_offsets([text])[1][:, 0].tolist()
    else:  # Without offsets, the tokens are taken to be of one size.
        count = len(model.tokenizer.encode([text]).ids)
        starts = [len(text) * token // count for token in range(count)]

    def cut(length: int) -> str:
        if length >= len(starts):
            return text
        return text[starts[-length] :] if keeps_end else text[: starts[length]]

    return cut
