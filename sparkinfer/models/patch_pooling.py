"""From the last hidden states of an image's patches to one vector."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda tokens: tokens[:, 0].float(),
    "max": lambda tokens: tokens.float().amax(1),
    "mean": lambda tokens: tokens.float().mean(1),
    "mean_after_cls": lambda tokens: tokens[:, 1:].float().mean(1),
}


def pool_patches(tokens: Tensor, modes: Sequence[str]) -> Tensor:
    """`tokens` is (images, tokens, channels), with any class token first. Gives the modes side by side, in float32."""
    return torch.cat([_POOLINGS[mode](tokens) for mode in modes], dim=1)


def as_tokens(hidden: Tensor) -> Tensor:
    """A convolution's map has its channels first. A vector is one token."""
    return hidden if hidden.ndim == 3 else hidden.reshape(*hidden.shape[:2], -1).transpose(1, 2)
