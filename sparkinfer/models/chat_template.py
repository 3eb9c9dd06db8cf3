"""A model's chat template on a whole conversation, as transformers renders it, but without importing transformers."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class ChatTemplate:
    """Read from the files that a tokenizer's `save_pretrained` wrote."""

    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        file = folder / "chat_template.jinja"
        saved = file.read_text(encoding="utf-8") if file.is_file() else config["chat_template"]
        self.source: str = saved if isinstance(saved, str) else {t["name"]: t["template"] for t in saved}["default"]
        tokens = {name: value for name, value in config.items() if name.endswith("_token")}
        spellings = {name: value["content"] if isinstance(value, dict) else value for name, value in tokens.items()}
        self._special_tokens = {name: spelling for name, spelling in spellings.items() if isinstance(spelling, str)}

    def render(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any], now: datetime) -> str:
        variables = {"tools": None, "documents": None, **self._special_tokens, **options}
        return self._compiled.render(variables, messages=messages, strftime_now=now.strftime)

    @cached_property
    def _compiled(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        return environment.from_string(self.source, {"raise_exception": _raise})


class _GenerationBlock(Extension):
    """It marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
