"""What the driver learns about a model, stored so that no one needs transformers to learn it again."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

CARD_FILE = "sparkinfer.json"
WEIGHTS_FILE = "model.safetensors"
DENSE_FILE = "dense.safetensors"

Head = Literal["sequence", "token", "span", "embedding", "text"]
"""What a model gives: logits a sequence, label or answer logits a token, a vector a sequence, or generated tokens."""


@dataclass(frozen=True)
class Template:
    """The special tokens around one text, or around a pair."""

    specials: list[list[int]]
    """The ids before each text, and after the last."""
    special_types: list[list[int]] | None = None
    text_types: list[int] | None = None
    """Token type ids, of the special tokens and of each text. None if the model takes none."""

    @property
    def size(self) -> int:
        return sum(map(len, self.specials))

    def with_prefix(self, ids: list[int]) -> "Template":
        """This template, with `ids` just before the first text."""
        specials = [self.specials[0] + ids, *self.specials[1:]]
        if not (self.special_types and self.text_types):
            return Template(specials)
        leading = self.special_types[0] + self.text_types[:1] * len(ids)
        return Template(specials, [leading, *self.special_types[1:]], self.text_types)


@dataclass(frozen=True)
class TokenizerCard:
    kind: Literal["tokenizers", "sentencepiece", "transformers"]
    single: Template
    pair: Template | None
    unknown_id: int | None
    special_ids: list[int]
    cleans_spaces: bool


@dataclass(frozen=True)
class Languages:
    """The languages that a translation model's tokenizer declares, by the model's own codes."""

    token_ids: dict[str, int] = field(default_factory=dict)
    source_specials: dict[str, list[list[int]]] = field(default_factory=dict)
    """For M2M100, NLLB and mBART: the special tokens around a text in each language."""
    target_starts_decoder: bool = False
    """mBART-25 starts from the target's token, where the others force it as their first output."""
    source: str | None = None
    target: str | None = None
    """For Marian: a language, or a group of them."""


@dataclass(frozen=True)
class Pooling:
    """A sentence-transformers pipeline, from the hidden states on."""

    modes: list[str]
    steps: list[str] = field(default_factory=list)
    """Each is "normalize", or a dense layer named by its activation."""
    include_prompt: bool = True
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    lower_case: bool = False
    dimensions: int | None = None


@dataclass(frozen=True)
class Card:
    head: Head
    config: dict[str, Any]
    labels: list[str]
    window: int
    """The tokens that a sequence holds by default."""
    max_positions: int | None
    pad_id: int
    ignores_padding: bool
    tokenizer: TokenizerCard
    generation: dict[str, Any]
    languages: Languages
    pooling: Pooling | None

    @property
    def per_token(self) -> bool:
        return self.head in ("token", "span")

    def write(self, folder: Path) -> None:
        (folder / CARD_FILE).write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Card":
        card = json.loads((folder / CARD_FILE).read_bytes())
        tokenizer = card["tokenizer"]
        for name in ("single", "pair"):
            tokenizer[name] = tokenizer[name] and Template(**tokenizer[name])
        card["tokenizer"] = TokenizerCard(**tokenizer)
        card["languages"] = Languages(**card["languages"])
        card["pooling"] = card["pooling"] and Pooling(**card["pooling"])
        return cls(**card)
