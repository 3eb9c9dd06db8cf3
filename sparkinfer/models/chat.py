"""Renders a tokenizer's chat template around one message from the user."""

from dataclasses import replace
from typing import Any

from sparkinfer.errors import ModelError
from sparkinfer.models.spec import Chat

_MARKER = " \ue000 "


def render_chat(tokenizer: Any, chat: Chat, system: str = "") -> Chat:
    """`chat`, with the text that its template writes now, after this system message if there is one."""
    texts = {"system": system, "user": _MARKER}
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if chat.typed_content else text}
        for role, text in texts.items()
        if text
    ]
    try:
        whole = tokenizer.apply_chat_template(messages, tokenize=False, **chat.options)
    except Exception as error:  # A template raises whatever its author chose.
        raise ModelError(f"This model's chat template refuses the messages: {error}") from error
    strips = _MARKER not in whole
    parts = whole.split(_MARKER.strip() if strips else _MARKER)
    if len(parts) != 2:
        raise ModelError("This model's chat template does not quote the user's message once. Remove the template.")
    dated = "strftime_now" in str(tokenizer.chat_template)
    return replace(chat, before=parts[0], after=parts[1], strips=strips, dated=dated)
