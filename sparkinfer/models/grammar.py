"""Which tokens keep an answer within a JSON Schema. Every backend that can be constrained asks here."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from sparkinfer.errors import ModelError, OptionError
from sparkinfer.models.prepared import Model
from sparkinfer.models.tokenizer import TOKENIZER_FILE
from sparkinfer.sequences import Array

_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""That of `json.dumps`. With one layout, all that lies between two values is forced."""
_PRINTABLE = bytes(range(32, 127)).decode()


class Answer:
    """One row's way through the grammar."""

    def __init__(self, matcher: LLMatcher, beginning: Sequence[int], vocabulary_size: int) -> None:
        self._matcher, self._vocabulary_size = matcher, vocabulary_size
        self._due = list(beginning)
        """What is left to write of the given beginning."""

    @property
    def is_over(self) -> bool:
        """Whether only an end token may follow."""
        return self._matcher.is_stopped()

    def write(self, token: int) -> None:
        self._matcher.consume_token(token)
        del self._due[:1]

    def write_forced(self, most: int) -> list[int]:
        """The next tokens, as far as the beginning and the grammar leave no choice."""
        written: list[int] = []
        while not self.is_over and (tokens := (self._due or self._matcher.compute_ff_tokens())[: most - len(written)]):
            self._matcher.consume_tokens(tokens)
            del self._due[: len(tokens)]
            written += tokens
        return written

    def allowed_bits(self) -> bytes:
        if self._due:
            return (1 << self._due[0]).to_bytes(-(-self._vocabulary_size // 8), "little")
        return self._matcher.compute_bitmask()[: -(-self._vocabulary_size // 8)]


class Grammar:
    def __init__(self, model: Model, schema: str, ends: tuple[int, ...]) -> None:
        self._tokenizer = _byte_tokenizer(model, ends)
        written = _PRINTABLE + json.dumps(json.loads(schema), ensure_ascii=False)
        if self._tokenizer.decode_str(self._tokenizer.tokenize_str(written)) != written:
            raise _cannot_write()
        grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_LAYOUT)
        self._start = LLMatcher(self._tokenizer, grammar, log_level=0)
        if self._start.is_error():
            raise OptionError(f"The schema cannot be enforced: {self._start.get_error().splitlines()[0]}")

    def begin(self, beginning: Sequence[int] = ()) -> Answer:
        return Answer(self._start.deep_copy(), beginning, self._tokenizer.vocab_size)

    def as_beginning(self, text: str) -> list[int] | None:
        """Its tokens, if an answer can begin with it."""
        tokens = self._tokenizer.tokenize_str(text)
        return tokens if self._start.deep_copy().try_consume_tokens(tokens) == len(tokens) else None

    def text(self, ids: list[int]) -> str:
        """Exactly what the grammar saw, which a tokenizer's own clean-up would change."""
        return self._tokenizer.decode_str([i for i in ids if i not in self._tokenizer.eos_tokens])


def banned_tokens(answers: Sequence[Answer], vocabulary_size: int) -> Array:
    """For each answer and each token, whether it may not come next."""
    bits = np.frombuffer(b"".join(answer.allowed_bits() for answer in answers), np.uint8).reshape(len(answers), -1)
    allowed = np.unpackbits(bits, axis=1, count=vocabulary_size, bitorder="little").view(bool)
    banned: Array = np.logical_not(allowed, out=allowed)
    return banned


def grammar_of(model: Model, settings: Mapping[str, Any]) -> Grammar | None:
    """That of the setting `json_schema`, which is JSON text."""
    if not settings.get("json_schema"):
        return None
    return _compiled(model, settings["json_schema"], tuple(np.ravel(settings["eos_token_id"]).tolist()))


_compiled = lru_cache(maxsize=8)(Grammar)


@lru_cache(maxsize=2)
def _byte_tokenizer(model: Model, ends: tuple[int, ...]) -> LLTokenizer:
    if model.spec.tokenizer.kind != "tokenizers":
        raise _cannot_write()
    description = json.loads((model.folder / TOKENIZER_FILE).read_bytes()) | {"padding": None, "truncation": None}
    try:
        return LLTokenizer(json.dumps(description), eos_token=list(ends), slices=LLTokenizer.json_slices())
    except ValueError as error:
        raise _cannot_write() from error


def _cannot_write() -> ModelError:
    return ModelError(
        "This model's vocabulary cannot write the schema's JSON. Choose a model whose tokenizer can spell every byte, "
        "as Llama's, Qwen's and SmolLM's can, or pass choices."
    )
