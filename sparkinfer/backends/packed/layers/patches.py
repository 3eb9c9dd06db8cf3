"""From pixels to a stack's first hidden states, and from its last to one vector by attention."""

import math

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from sparkinfer.backends.packed import vision_blueprint
from sparkinfer.backends.packed.layers.feed_forward import FeedForward
from sparkinfer.backends.packed.layers.norms import ResidualNorm, load_norm
from sparkinfer.backends.packed.layers.weights import Weights


class Patches:
    def __init__(self, described: vision_blueprint.Patches, weights: Weights, image_size: list[int]) -> None:
        name = described.projection
        weight = weights.read(f"{name}.weight")
        width, _, *self._size = weight.shape
        self._grid = [whole // patch for whole, patch in zip(image_size, self._size, strict=True)]
        # The convolution's steps are as long as its kernel, so it is one product.
        self._project = weights.product(name, weight.flatten(1), weights.bias(name), quantizes=False)
        positions = weights.read(described.positions).float().view(-1, width)
        self._class_token = None
        if described.class_token:
            self._class_token = weights.place(weights.read(described.class_token).view(1, 1, width) + positions[0])
            positions = positions[1:]
        self.length = math.prod(self._grid) + bool(described.class_token)
        """The tokens of an image."""
        self._positions = weights.place(_stretched(positions, self._grid) if described.stretches else positions)
        self._normalize = load_norm(described.norm, weights) if described.norm else None

    def __call__(self, pixels: Tensor) -> Tensor:
        """From (images, channels, height, width) to (images, tokens, hidden size)."""
        count, (rows, columns), (height, width) = len(pixels), self._grid, self._size
        patches = pixels[..., : rows * height, : columns * width].reshape(count, -1, rows, height, columns, width)
        x = self._project(patches.permute(0, 2, 4, 1, 3, 5).reshape(count * rows * columns, -1))
        x = x.view(count, rows * columns, -1).add_(self._positions)
        if self._class_token is not None:
            x = torch.cat([self._class_token.expand(count, 1, -1), x], dim=1)
        return self._normalize(x) if self._normalize else x


def _stretched(positions: Tensor, grid: list[int]) -> Tensor:
    side = math.isqrt(len(positions))
    square = positions.t().reshape(1, -1, side, side)
    stretched: Tensor = interpolate(square, grid, mode="bicubic", align_corners=False)
    return stretched[0].flatten(1).t().contiguous()


class AttentionPooling:
    """The query is fixed, so it is taken through the keys' weights once, and only the pooled tokens get values."""

    def __init__(self, described: vision_blueprint.AttentionPooling, weights: Weights) -> None:
        name, heads = described.attention, described.heads
        to_query, to_key, to_value = weights.read(f"{name}.in_proj_weight").float().unflatten(0, (3, heads, -1))
        query_bias, _, value_bias = weights.read(f"{name}.in_proj_bias").float().view(3, heads, -1)
        query = to_query @ weights.read(described.query).float().flatten() + query_bias
        self._to_scores = weights.place(torch.einsum("hs,hsc->hc", query / query.shape[1] ** 0.5, to_key))
        self._to_value, self._value_bias = weights.place(to_value), weights.place(value_bias)
        self._output = weights.head(f"{name}.out_proj")
        layer = described.feed_forward
        self._feed_forward = FeedForward(layer, ResidualNorm(layer.norm, True, layer.output, weights), weights)

    def __call__(self, tokens: Tensor) -> Tensor:
        pooled = (self._to_scores @ tokens.mT).softmax(-1) @ tokens
        values = torch.einsum("ihc,hsc->ihs", pooled, self._to_value) + self._value_bias
        return self._feed_forward(self._output(values.flatten(1)))
