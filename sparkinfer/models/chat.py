"""Renders a tokenizer's chat template around one message from the user, or around a query and a document."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparkinfer.errors import ModelError
from sparkinfer.models.spec import Chat

_MARKERS = {"user": " \ue000 ", "query": " \ue000 ", "document": " \ue001 "}


def render_chat(tokenizer: Any, chat: Chat, system: str = "") -> Chat:
    """`chat`, with the text that its template writes now, after this system message if there is one."""
    markers = {role: _MARKERS[role] for role in (["user"] if chat.between is None else ["query", "document"])}
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if chat.typed_content else text}
        for role, text in {"system": system, **markers}.items()
        if text
    ]
    try:
        whole = tokenizer.apply_chat_template(messages, tokenize=False, **chat.options)
    except Exception as error:  # A template raises whatever its author chose.
        raise ModelError(f"This model's chat template refuses the messages: {error}") from error
    strips = not all(marker in whole for marker in markers.values())
    quoted = [marker.strip() if strips else marker for marker in markers.values()]
    pieces = re.split(f"({'|'.join(quoted)})", whole)
    if pieces[1::2] != quoted:
        raise ModelError("This model's chat template does not quote the user's message once. Remove the template.")
    before, *between, after = pieces[::2]
    dated = "strftime_now" in str(tokenizer.chat_template)
    return replace(chat, before=before, between=next(iter(between), None), after=after, strips=strips, dated=dated)


def pair_chat(tokenizer: Any, root: Path) -> Chat | None:
    """The chat in which sentence-transformers' CrossEncoder puts a pair, if the template quotes both texts."""
    from sparkinfer.models import sentence_modules  # Imports torch, and workers import this module.

    if sentence_modules.modules(root):
        candidates = list(filter(None, [sentence_modules.declared_chat(root)]))
    else:
        candidates = [Chat({}), Chat({}, typed_content=True)] if getattr(tokenizer, "chat_template", None) else []
    for chat in candidates:
        with suppress(ModelError):
            return render_chat(tokenizer, replace(chat, between=""))
    return None
