"""How a vision model is described, in the way of `blueprint.py`."""

from collections.abc import Sequence
from dataclasses import dataclass

from sparkinfer.backends.base import Unsupported
from sparkinfer.backends.packed.blueprint import Dense, FeedForward, Norm, Rescaled, Stack
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import OWN_POOLING, ModelSpec


@dataclass(frozen=True)
class Patches:
    projection: str
    positions: str
    """A tensor with a row for any class token, and for each patch of a square."""
    class_token: str | None = None
    norm: Norm | None = None
    stretches: bool = False
    """Whether the positions are resized to suit the image."""


@dataclass(frozen=True)
class AttentionPooling:
    """One learned query attends to the patches, through torch's `MultiheadAttention`."""

    query: str
    attention: str
    heads: int
    feed_forward: FeedForward


@dataclass(frozen=True)
class VisionTransformer:
    patches: Patches
    stack: Stack
    pooling: tuple[str, ...] | AttentionPooling
    """The modes of `pool_patches`, side by side."""
    head: tuple[Dense, ...] = ()
    rescaled: tuple[Rescaled, ...] = ()


@dataclass(frozen=True)
class Convolution:
    """Padded to keep its input's size but for the stride, and followed by a batch norm."""

    name: str
    norm: str
    stride: int = 1


@dataclass(frozen=True)
class ResidualBlock:
    """ReLU follows each convolution of the branch: the last, once the shortcut is added."""

    branch: tuple[Convolution, ...]
    shortcut: Convolution | None


@dataclass(frozen=True)
class ResidualNetwork:
    stem: Convolution
    """ReLU and a max pool follow it."""
    blocks: tuple[ResidualBlock, ...]
    pooling: tuple[str, ...]
    head: tuple[Dense, ...] = ()


def pooling_modes(spec: ModelSpec, own: str) -> tuple[str, ...]:
    """`own` is what the model does for itself."""
    modes = spec.pooling.modes if spec.output is Output.VECTOR and spec.pooling else [OWN_POOLING]
    return tuple(own if mode == OWN_POOLING else mode for mode in modes)


def spelt(spec: ModelSpec, base: str, *spellings: Sequence[str]) -> list[str]:
    """Layers under `base`, by the first of these lists of names that the model has."""
    for names in spellings:
        if f"{base}.{names[0]}.weight" in spec.weight_names:
            return [f"{base}.{name}" for name in names]
    raise Unsupported("the packed backend does not know this version's names for the model's weights")


def require_size(spec: ModelSpec, size: object) -> None:
    """For a model whose positions suit one size of image."""
    if spec.image_steps is None or spec.image_steps.size != [size, size]:
        raise Unsupported("the model's processor does not simply give a square of the size that the model declares")
