"""What the driver learns about a model, stored so that no one needs transformers to learn it again."""

import json
from dataclasses import asdict, dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from sparkinfer.models.outputs import Output

SPEC_FILE = "sparkinfer.json"
WEIGHTS_FILE = "model.safetensors"
DENSE_FILE = "dense.safetensors"
SCORED_TOKENS = "scored_token_ids"
"""In the configuration of a classifier that we made from a language model: the tokens whose logits it compares."""

OWN_POOLING = "own"
"""The mode of a model that pools for itself, such as ResNet or either tower of CLIP."""

Medium = Literal["text", "image", "audio"]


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

    def in_parts(self, count: int) -> "Template":
        """This template of one text, for that text given in several parts."""

        def spread(ends: list[list[int]]) -> list[list[int]]:
            return [ends[0], *([] for _ in range(count - 1)), ends[1]]

        if not (self.special_types and self.text_types):
            return Template(spread(self.specials))
        return Template(spread(self.specials), spread(self.special_types), self.text_types * count)

    def with_prefix(self, ids: list[int]) -> "Template":
        """This template of a model that takes no token types, with `ids` just before the first text."""
        return Template([self.specials[0] + ids, *self.specials[1:]])


@dataclass(frozen=True)
class TokenizerSpec:
    kind: Literal["tokenizers", "sentencepiece", "transformers"] = "transformers"
    single: Template = field(default_factory=lambda: Template([[], []]))
    pair: Template | None = None
    unknown_id: int | None = None
    mask_token: str | None = None
    special_ids: list[int] = field(default_factory=list)
    control_tokens: dict[str, int] = field(default_factory=dict)
    """The spellings that the tokenizer reads as a signal to the model, and not as text. With their ids."""
    cleans_spaces: bool = False
    truncates_left: bool = False


@dataclass(frozen=True)
class Chat:
    """A chat template's text around one message from the user, or around a query and a document."""

    options: dict[str, Any]
    """The template's own arguments."""
    typed_content: bool = False
    """Whether the template takes a message as a list of typed parts, and not as a string."""
    before: str = ""
    after: str = ""
    strips: bool = False
    dated: bool = False
    """Whether the template reads the clock, so that its text does not keep."""
    between: str | None = None
    """The text from a query to its document. None for one message."""

    @property
    def parts(self) -> list[str]:
        return [part for part in (self.before, self.between, self.after) if part is not None]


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
    characters_a_token: int | None = None
    """model2vec truncates a text by characters first, to this many for each token of the window."""
    unsupported: list[str] = field(default_factory=list)
    """The declared settings that we cannot honour."""
    size: int | None = None
    """Of the vectors, where the configuration does not tell."""


@dataclass(frozen=True)
class ImageSteps:
    """An image processor resizes, keeps the middle, and maps each level to `(level * scale - mean) / std`."""

    size: list[int]
    """The height and width that are kept."""
    resized: list[int] | None
    """The height and width to resize to. None keeps the proportions, and scales to `shortest_edge`."""
    shortest_edge: int
    resample: int
    """The filter, by Pillow's number for it."""
    resizes_with: Literal["pillow", "torch"] = "pillow"
    """They round differently, and transformers may take torch's where torchvision is installed."""
    scale: float = 1.0
    mean: list[float] = field(default_factory=lambda: [0.0] * 3)
    std: list[float] = field(default_factory=lambda: [1.0] * 3)


@dataclass(frozen=True)
class SampleLogits:
    """A generating model's best next tokens after `decoded`, given `source` if it has an encoder."""

    source: list[int]
    decoded: list[int]
    best_ids: list[int]
    best_logits: list[float]
    spread: float
    """The standard deviation of all the logits."""
    precision: str
    """That in which the weights are stored, and these were computed."""


@dataclass(frozen=True)
class ModelSpec:
    output: Output | None
    """None where only the tokenizer is prepared."""
    config: dict[str, Any]
    window: int
    """The tokens that a sequence holds by default."""
    max_positions: int | None
    pipeline: str | None = None
    """The task of the transformers pipeline that it was prepared for."""
    medium: Medium = "text"
    pipeline_parameters: list[str] | None = None
    """The keywords that the pipeline can be called with. None if it takes any."""
    labels: list[str] = field(default_factory=list)
    pad_id: int = 0
    ignores_padding: bool = True
    tokenizer: TokenizerSpec = field(default_factory=TokenizerSpec)
    generation: dict[str, Any] = field(default_factory=dict)
    sample_logits: SampleLogits | None = None
    chat: Chat | None = None
    languages: Languages = field(default_factory=Languages)
    pooling: Pooling | None = None
    image_steps: ImageSteps | None = None
    """None where only transformers' own processor will do."""
    weight_names: list[str] = field(default_factory=list)
    """Of a vision model. They differ between versions of transformers."""
    text_tower: "ModelSpec | None" = None
    """Of a model such as CLIP, whose own spec is that of its tower for images."""

    @property
    def pads_to_window(self) -> bool:
        """SigLIP reads its padding as text, and takes its vector from the last place."""
        return str(self.config.get("model_type")).startswith("siglip")

    @property
    def is_causal(self) -> bool:
        return self.output is Output.GENERATED_TOKENS and not self.config.get("is_encoder_decoder")

    @property
    def overflows_float16(self) -> bool:
        """Gemma's activations outgrow float16 on many texts, though not on every probe."""
        return "gemma" in self.config.get("model_type", "")

    @property
    def per_token(self) -> bool:
        return self.output is not None and self.output.per_token

    def write(self, folder: Path) -> None:
        (folder / SPEC_FILE).write_text(json.dumps(asdict(self), default=attrgetter("value")), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "ModelSpec":
        return cls._from_json(json.loads((folder / SPEC_FILE).read_bytes()))

    @classmethod
    def _from_json(cls, spec: dict[str, Any]) -> "ModelSpec":
        spec["output"] = spec["output"] and Output(spec["output"])
        tokenizer = spec["tokenizer"]
        for name in ("single", "pair"):
            tokenizer[name] = tokenizer[name] and Template(**tokenizer[name])
        spec["tokenizer"] = TokenizerSpec(**tokenizer)
        spec["languages"] = Languages(**spec["languages"])
        spec["sample_logits"] = spec["sample_logits"] and SampleLogits(**spec["sample_logits"])
        spec["chat"] = spec["chat"] and Chat(**spec["chat"])
        spec["pooling"] = spec["pooling"] and Pooling(**spec["pooling"])
        spec["image_steps"] = spec["image_steps"] and ImageSteps(**spec["image_steps"])
        spec["text_tower"] = spec["text_tower"] and cls._from_json(spec["text_tower"])
        return cls(**spec)
