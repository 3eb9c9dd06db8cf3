"""How an architecture is described: the names of its weights, and the order of its layers.

A blueprint is plain data, so the driver can tell what we run without importing torch. `layers/` builds from it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from sparkinfer.backends.base import Unsupported

Config = Mapping[str, Any]

_ACTIVATIONS = {
    **{name: name for name in ("gelu", "relu", "silu", "tanh")},
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "swish": "silu",
}


@dataclass(frozen=True)
class Norm:
    name: str
    epsilon: float
    root_mean_square: bool = False
    weight_offset: float = 0.0
    """Added to the stored weight."""


@dataclass(frozen=True)
class Dense:
    name: str
    activation: str = "none"


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]


@dataclass(frozen=True)
class BucketedBias:
    """A learned score for each head and bucket of distances, as T5 has it."""

    table: str
    buckets: int
    max_distance: int
    causal: bool = False
    """Whether all the buckets are for keys behind the query."""


@dataclass(frozen=True)
class DisentangledBias:
    """DeBERTa's scores between a token's content and another's relative position."""

    table: str
    norm: Norm | None
    buckets: int
    max_distance: int


@dataclass(frozen=True)
class Attention:
    norm: Norm | None
    projections: tuple[str, ...]
    """To the query, key and value; or one layer that gives all three."""
    output: str
    heads: int
    head_size: int
    key_heads: int | None = None
    """Where heads share their keys and values."""
    scale: float | None = None
    """Of the scores, if not the usual one."""
    causal: bool = False
    reach: int | None = None
    """The greatest distance at which one token sees another."""
    rotary: Rotary | None = None
    head_norms: tuple[Norm, Norm] | None = None
    """Of the queries and of the keys."""
    bias: BucketedBias | DisentangledBias | None = None
    reads_source: bool = False
    """Whether the keys and values come from the encoder's output."""
    transposed: bool = False
    """Whether the weights are stored as (inputs, outputs)."""


@dataclass(frozen=True)
class FeedForward:
    norm: Norm | None
    expand: tuple[str, ...]
    """The activation follows the first. A gated layer has a second, or one layer that gives both."""
    output: str
    activation: str
    gated: bool = False
    transposed: bool = False


@dataclass(frozen=True)
class Sinusoids:
    """Fixed positions: sines in the first half of the channels, and cosines in the second."""

    count: int
    steps: int
    """From one channel to the next, the frequency falls by this root of 10,000."""


@dataclass(frozen=True)
class Embeddings:
    words: tuple[str, ...]
    """The names that the table may be saved under. Of tied weights, only one is."""
    scale: float = 1.0
    positions: str | None = None
    sinusoids: Sinusoids | None = None
    """For where the table of positions was not saved."""
    first_position: int = 0
    padding_id: int | None = None
    """A token that takes no position of its own, as in RoBERTa, but the one before `first_position`."""
    types: str | None = None
    norm: Norm | None = None
    projection: str | None = None


@dataclass(frozen=True)
class Stack:
    embeddings: Embeddings | None
    """None where the input is not tokens."""
    layers: tuple[Attention | FeedForward, ...]
    norms_first: bool
    """Whether a layer's norm comes before it, or after its residual sum."""
    final_norm: Norm | None = None
    """Only where norms come first."""


@dataclass(frozen=True)
class Vocabulary:
    """A generating model's last product."""

    names: tuple[str, ...]
    scale: float = 1.0
    """Of its input."""
    bias: str | None = None


@dataclass(frozen=True)
class Rescaled:
    """A layer whose output is multiplied by a number, or by the vector of this name."""

    name: str
    factor: float | str
    with_bias: bool = True


class Reads(Enum):
    """The tokens of each sequence that the head reads."""

    EVERY = "every"
    FIRST = "first"
    LAST = "last"
    MEAN = "mean"


@dataclass(frozen=True)
class Blueprint:
    stack: Stack
    head: tuple[Dense | Norm, ...] = ()
    reads: Reads = Reads.EVERY
    source_stack: Stack | None = None
    """The encoder of an encoder-decoder model."""
    vocabulary: Vocabulary | None = None
    start_id: int | None = None
    """For a classifier whose decoder reads the text again, one token later: the token that it starts with."""
    ignored_ending: int | None = None
    """A token that the head passes over at the end of a sequence."""
    rescaled: tuple[Rescaled, ...] = ()


def activation(name: str) -> str:
    """Our name for one of transformers' activations."""
    if name not in _ACTIVATIONS:
        raise Unsupported(f"the packed backend lacks the activation {name}")
    return _ACTIVATIONS[name]


def refuse(config: Config, *settings: str) -> None:
    for setting in settings:
        if config.get(setting):
            raise Unsupported(f"the packed backend cannot honour {setting}")
