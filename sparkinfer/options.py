"""The keyword options of the factories, declared once."""

import difflib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import UnionType
from typing import Any, Literal, TypedDict, Union, get_args, get_origin, get_type_hints

from sparkinfer.errors import OptionError

Device = int | Literal["auto", "cpu"]
Precision = Literal["auto", "fast", "float32", "float16", "bfloat16"]
BackendName = Literal["auto", "torch", "packed", "static", "transformers", "ctranslate2", "onnx", "tensorrt"]
LongText = Literal["window", "truncate", "error"]
OnError = Literal["raise", "null", "report"]


class CommonOptions(TypedDict, total=False):
    """What every factory takes. docs/options.md describes each."""

    revision: str | None
    token: str | bool | None
    trust_remote_code: bool
    tokenizer: object
    subfolder: str | os.PathLike[str] | None
    cache_dir: str | os.PathLike[str] | None
    device: Device
    precision: Precision
    backend: BackendName
    engine: str | os.PathLike[str] | None
    batch_size: int | None
    long_text: LongText | None
    max_length: int | None
    on_error: OnError


class GenerationSettings(TypedDict, total=False):
    """Settings of transformers' `generate`, which override the model's own."""

    num_beams: int
    max_new_tokens: int
    min_new_tokens: int
    min_length: int
    length_penalty: float
    early_stopping: bool | Literal["never"]
    no_repeat_ngram_size: int
    encoder_no_repeat_ngram_size: int
    repetition_penalty: float
    encoder_repetition_penalty: float
    renormalize_logits: bool
    bad_words_ids: list[list[int]] | None
    suppress_tokens: list[int] | None
    begin_suppress_tokens: list[int] | None
    forced_bos_token_id: int | None
    forced_eos_token_id: int | None
    eos_token_id: int | list[int]
    do_sample: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float


SAMPLING_SETTINGS = frozenset({"temperature", "top_k", "top_p", "min_p", "typical_p"})
"""Read only when sampling."""


class GeneratingOptions(CommonOptions, GenerationSettings, total=False):
    """What the factories that generate text take."""

    clean_up_tokenization_spaces: bool


@dataclass(frozen=True)
class Options:
    """The common options that travel to the workers. The token is not among them."""

    trust_remote_code: bool = False
    device: Device = "auto"
    precision: Precision = "auto"
    backend: BackendName = "auto"
    engine: str | None = None
    batch_size: int | None = None
    long_text: LongText | None = None
    max_length: int | None = None
    on_error: OnError = "raise"

    def __post_init__(self) -> None:
        check_positive(batch_size=self.batch_size, max_length=self.max_length)
        if isinstance(self.device, int) and self.device < -1:
            raise OptionError(f"device={self.device} is no device: pass 0 for the first GPU, or 'cpu'.")


@dataclass(frozen=True, repr=False)
class Default:
    """The value of an argument that the caller left out."""

    value: Any

    def __repr__(self) -> str:
        return repr(self.value)


def default(value: Any) -> Any:
    """A factory's default. A setting that comes with the model replaces it, but never a value that was passed."""
    return Default(value)


def check_keywords(given: Mapping[str, Any], declared: type) -> None:
    """Refuse the keywords that the TypedDict `declared` lacks, and values of another type."""
    hints = get_type_hints(declared)
    for name, value in given.items():
        if name not in hints:
            raise OptionError(f"Unknown option {name!r}. {suggest(name, hints)}")
        check_value(name, value, hints[name])


def check_value(name: str, value: object, hint: Any) -> None:
    if not _fits(value, hint):
        shown = f"of type {type(value).__name__}" if name == "token" else repr(value)
        raise OptionError(f"{name} must be {_describe(hint)}, not {shown}.")


def check_positive(**values: object) -> None:
    for name, value in values.items():
        if value is not None and not (type(value) is int and value > 0):
            raise OptionError(f"{name} must be a whole number above 0, not {value!r}.")


def suggest(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(sorted(known))}."


def _fits(value: object, hint: Any) -> bool:
    origin = get_origin(hint)
    if origin in (Union, UnionType):
        return any(_fits(value, member) for member in get_args(hint))
    if origin is Literal:
        return value in get_args(hint)
    if isinstance(value, bool):
        return hint is bool
    return isinstance(value, (int, float) if hint is float else origin or hint)


def _describe(hint: Any) -> str:
    origin = get_origin(hint)
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, get_args(hint)))
    if origin is Literal:
        return " or ".join(map(repr, get_args(hint)))
    return "None" if hint is type(None) else str(hint.__name__)
