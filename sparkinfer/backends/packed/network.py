"""The packed encoder's weights and arithmetic."""

from dataclasses import dataclass

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import embedding, layer_norm

from sparkinfer.backends.base import Setup
from sparkinfer.backends.packed.attention import Layout, choose_attention
from sparkinfer.backends.packed.families import ACTIVATIONS, FAMILIES
from sparkinfer.backends.packed.int8 import Int8Linear
from sparkinfer.backends.packed.linear import Linear
from sparkinfer.backends.packed.segments import choose_reduce
from sparkinfer.backends.pooling import Pooler
from sparkinfer.models.card import WEIGHTS_FILE

Norm = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class _Layer:
    first_query: Linear | None
    """Set on a last layer whose output is read only at each sequence's first token."""
    project: Linear
    """To query, key and value; or, beside `first_query`, to key and value."""
    input_norm: Norm
    attention_out: Linear
    attention_norm: Norm
    expand: Linear
    contract: Linear


class _Weights:
    def __init__(self, setup: Setup, device: torch.device, dtype: torch.dtype, linear: type[Linear]) -> None:
        self._path, self._device, self._dtype = setup.model.folder / WEIGHTS_FILE, device, dtype
        self._linear = linear

    def read(self, name: str) -> Tensor:
        # A mapping for each tensor, so that its pages leave this process once it has been converted.
        with safe_open(self._path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype)

    def norm(self, name: str, shift: Tensor | float = 0.0) -> Norm:
        return self.place(self.read(f"{name}.weight").clone()), self.place(self.read(f"{name}.bias") + shift)

    def linear(self, *names: str, activation: str = "none", shift: Tensor | None = None) -> Linear:
        """The named layers as one product, for an input that is too large by `shift`."""
        parts = [self.read(f"{name}.weight") for name in names]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        bias = torch.cat([self.read(f"{name}.bias") for name in names])
        if shift is not None:
            bias -= weight @ shift
        return self._linear(self.place(weight), self.place(bias), activation)

    def product(self, name: str) -> Linear:
        return self._linear(self.place(self.read(f"{name}.weight")), None)


class Network:
    """The bias of each product that ends in a residual sum is moved into the norm before it.

    The sum is then the product's own accumulation, and a layer is four products, two norms and attention.
    """

    def __init__(self, setup: Setup, device: torch.device, dtype: torch.dtype, linear: type[Linear]) -> None:
        """`linear` is for the layers. The head has a plain product."""
        card = setup.model.card
        family, config = FAMILIES[card.config["model_type"]], card.config
        weights, head = (_Weights(setup, device, dtype, kind) for kind in (linear, Linear))
        base = "" if card.head == "embedding" else f"{family.base}."
        self._dtype = dtype
        self._epsilon = config.get("layer_norm_eps", 1e-12) if family.base != "distilbert" else 1e-12
        self._heads = config[family.heads]

        def table(kind: str) -> Tensor:
            # On a CPU a table stays mapped: workers share its pages, and touch only the rows that they use.
            tensor = weights.read(f"{base}embeddings.{kind}_embeddings.weight")
            return tensor if device.type == "cpu" else weights.place(tensor)

        self._words, self._positions = table("word"), table("position")
        self._types = table("token_type") if family.base != "distilbert" else None
        self.width = self._words.shape[1]
        self.attention = choose_attention(device, dtype, self.width // self._heads, quantized=linear is Int8Linear)

        self._pooler = Pooler(setup).to(device) if card.head == "embedding" else None
        if self._pooler and not self._pooler.reads_first_token_only:
            self._reduce = choose_reduce(device)
        self._head: list[Linear] = []
        if card.head == "sequence":
            dense, activation, out = family.sequence_head
            self._head = [head.linear(dense, activation=activation), head.linear(out)]
        elif card.per_token:
            self._head = [head.linear("classifier" if card.head == "token" else "qa_outputs")]
        first_only = card.head == "sequence" or bool(self._pooler and self._pooler.reads_first_token_only)

        self._layers = []
        norm = f"{base}embeddings.LayerNorm"
        for number in range(config[family.layers]):
            at = f"{base}{family.layer.format(number)}."
            shift, inner = (weights.read(f"{at}{name}.bias") for name in (family.attention_out, family.contract))
            projected = [at + family.query, at + family.key, at + family.value]
            shortcut = first_only and number == config[family.layers] - 1
            activation = ACTIVATIONS[config[family.activation]]
            self._layers.append(
                _Layer(
                    first_query=weights.linear(projected.pop(0), shift=shift) if shortcut else None,
                    project=weights.linear(*projected, shift=shift),
                    input_norm=weights.norm(norm, shift),
                    attention_out=weights.product(at + family.attention_out),
                    attention_norm=weights.norm(at + family.attention_norm, inner),
                    expand=weights.linear(at + family.expand, activation=activation, shift=inner),
                    contract=weights.product(at + family.contract),
                )
            )
            norm = at + family.output_norm
        self._output_norm = weights.norm(norm)

    def __call__(self, tokens: Tensor, layout: Layout) -> Tensor:
        """The rows of `tokens`: id, position id, type id, place in the sequence, and tokens left in it."""
        x = embedding(tokens[0], self._words).add_(embedding(tokens[1], self._positions))
        if self._types is not None:
            x += embedding(tokens[2], self._types)
        x = x.to(self._dtype)
        for layer in self._layers:
            x = self._normalize(x, layer.input_norm)
            *query, key, value = layer.project(x).view(len(x), -1, self._heads, self.width // self._heads).unbind(1)
            if layer.first_query is not None:
                x = x.index_select(0, layout.bounds[:-1])
                query = [layer.first_query(x).unflatten(1, (self._heads, -1))]
            attended = self.attention(query[0], key, value, layout, layer.first_query is not None)
            x = self._normalize(layer.attention_out.add_to(x, attended.flatten(1)), layer.attention_norm)
            x = layer.contract.add_to(x, layer.expand(x))
        x = self._normalize(x, self._output_norm)
        for linear in self._head:
            x = linear(x)
        return x if self._pooler is None else self._pool(self._pooler, x, tokens, layout)

    def _normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return layer_norm(x, (self.width,), *norm, self._epsilon)

    def _pool(self, pooler: Pooler, x: Tensor, tokens: Tensor, layout: Layout) -> Tensor:
        if pooler.reads_first_token_only:
            vectors: Tensor = pooler.finish(x.float())
            return vectors
        return pooler.pool(x, tokens[3], tokens[4], lambda values, how: self._reduce(values, how, layout.bounds))
