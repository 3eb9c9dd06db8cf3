"""The settings of `generate`, as our search reads them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from sparkinfer.backends.base import Unsupported

_WITHOUT_EFFECT = {"bos_token_id", "pad_token_id", "use_cache", "cache_implementation", "num_return_sequences"}
_READ_BY_CONSTRAINTS = {"json_schema", "stop"}


@dataclass(frozen=True)
class Settings:
    """The names and defaults are transformers'. Token ids are tuples here, however they were given."""

    max_new_tokens: int
    decoder_start_token_id: int | None = None
    eos_token_id: tuple[int, ...] = ()
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    min_new_tokens: int | None = None
    min_length: int = 0
    repetition_penalty: float = 1.0
    encoder_repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    renormalize_logits: bool = False
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    choices: tuple[tuple[int, ...], ...] = ()
    """Ours: the answers to score, in place of a search."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Settings":
        """Raises `Unsupported` for a setting that would change `generate`'s text, and that we lack."""
        defaults = {field.name: field.default for field in fields(cls)}
        known: dict[str, Any] = {"decoder_start_token_id": given.get("bos_token_id")}
        for name, value in given.items():
            if name in defaults and value is not None:
                known[name] = _as_tuple(value) if defaults[name] == () else value
            elif (
                value and name not in _WITHOUT_EFFECT | _READ_BY_CONSTRAINTS and (name, value) != ("num_beam_groups", 1)
            ):
                raise Unsupported(f"the packed decoder lacks the setting {name}")
        return cls(**known)

    @property
    def candidates(self) -> int:
        """The continuations to weigh at each step: enough to fill the beams again if the best ones all end."""
        return 1 if self.num_beams == 1 else max(2, 1 + len(self.eos_token_id)) * self.num_beams


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if isinstance(value, int):
        return (value,)
    return tuple(item if isinstance(item, int) else tuple(item) for item in value)
