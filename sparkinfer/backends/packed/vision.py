"""Vision models with their heads, from pixels to their output."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from sparkinfer.backends.base import Setup
from sparkinfer.backends.packed import vision_blueprint
from sparkinfer.backends.packed.architectures import describe_vision
from sparkinfer.backends.packed.blueprint import Attention, Dense, Reads
from sparkinfer.backends.packed.layers.arithmetic import Arithmetic
from sparkinfer.backends.packed.layers.attention_kernels import Layout
from sparkinfer.backends.packed.layers.convolution import ResidualBlock, load_convolution
from sparkinfer.backends.packed.layers.media_model import MediaModel
from sparkinfer.backends.packed.layers.packed_context import PackedContext, choose_kernels
from sparkinfer.backends.packed.layers.patch_attention import among_patches, suits
from sparkinfer.backends.packed.layers.patches import AttentionPooling, Patches
from sparkinfer.backends.packed.layers.rescaled_weights import RescaledWeights
from sparkinfer.backends.packed.layers.stack import Stack
from sparkinfer.backends.packed.layers.weights import Weights
from sparkinfer.backends.pooling import Pooler
from sparkinfer.models.image_processor import PIXELS
from sparkinfer.models.outputs import Output
from sparkinfer.models.patch_pooling import as_tokens, pool_patches
from sparkinfer.models.prepared import Model


class PackedVisionEncoder(MediaModel):
    backend = "packed"

    @torch.inference_mode()
    def __init__(self, setup: Setup) -> None:
        model, described = setup.model, describe_vision(setup.model.spec)

        def build(arithmetic: Arithmetic) -> _Network:
            if isinstance(described, vision_blueprint.ResidualNetwork):
                return _ResidualNetwork(model, described, Weights(model, arithmetic))
            return _Transformer(model, described, RescaledWeights(model, arithmetic, described.rescaled))

        super().__init__(setup, build)
        if isinstance(described, vision_blueprint.ResidualNetwork):
            self.close_call_margin *= 3  # bfloat16 moves its logits further than a transformer's.


class _Network(ABC):
    def __init__(self, model: Model, head: tuple[Dense, ...], weights: Weights) -> None:
        self._device, self._dtype = weights.device, weights.dtype
        self._exact_weights = Weights(model, replace(weights.arithmetic, precision="float32"))
        # bfloat16 would round a logit of 10 by more than a close call's margin.
        self._head = [self._exact_weights.head(step.name, step.activation) for step in head]
        self._pooler = Pooler(model) if model.spec.output is Output.VECTOR else None

    @abstractmethod
    def features(self, pixels: Tensor) -> Tensor:
        """One vector for each image, from float32."""

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        x = self.features(inputs[PIXELS].to(self._device)).float()
        for step in self._head:
            x = step(x)
        return self._pooler.finish(x) if self._pooler else x


class _Transformer(_Network):
    def __init__(self, model: Model, described: vision_blueprint.VisionTransformer, weights: Weights) -> None:
        super().__init__(model, described.head, weights)
        assert model.spec.image_steps is not None
        self._patches = Patches(described.patches, weights, model.spec.image_steps.size)
        self._reads = Reads.FIRST if described.pooling == ("cls",) else Reads.EVERY
        self._stack = Stack(described.stack, weights, self._reads)
        self._kernels = choose_kernels([self._stack], weights)
        attention = described.stack.layers[0]
        if isinstance(attention, Attention) and suits(weights, attention.head_size, self._patches.length):
            self._kernels = dict.fromkeys(self._kernels, among_patches)
        pooling = described.pooling
        self._pooling = pooling if isinstance(pooling, tuple) else AttentionPooling(pooling, weights)

    def features(self, pixels: Tensor) -> Tensor:
        x = self._patches(pixels.to(self._dtype))
        count, length, _ = x.shape
        bounds = torch.arange(count + 1, dtype=torch.int32, device=x.device) * length
        places = torch.arange(count * length, device=x.device) % length
        context = PackedContext(places, Layout(bounds, length, [length] * count), self._kernels)
        x = self._stack(x.flatten(0, 1), context, bounds[:-1] if self._reads is Reads.FIRST else None)
        tokens = x.unflatten(0, (count, -1))
        return pool_patches(tokens, self._pooling) if isinstance(self._pooling, tuple) else self._pooling(tokens)


class _ResidualNetwork(_Network):
    def __init__(self, model: Model, described: vision_blueprint.ResidualNetwork, weights: Weights) -> None:
        super().__init__(model, described.head, weights)
        # Much of bfloat16's error in ResNet-50 arise in the stem and the first block.
        exact = self._exact_weights
        self._stem, self._pooling = load_convolution(described.stem, exact), described.pooling
        first, *others = described.blocks
        self._blocks = [ResidualBlock(first, exact), *(ResidualBlock(block, weights) for block in others)]

    def features(self, pixels: Tensor) -> Tensor:
        x = max_pool2d(self._stem(pixels.contiguous(memory_format=torch.channels_last)), 3, stride=2, padding=1)
        for block in self._blocks:
            x = block(x).to(self._dtype)
        return pool_patches(as_tokens(x), self._pooling)
