"""The packed encoder's weights and arithmetic."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import embedding, layer_norm

from sparkinfer.backends.base import Setup
from sparkinfer.backends.packed.families import ACTIVATIONS, FAMILIES
from sparkinfer.backends.packed.layers.attention import Layout, choose_attention
from sparkinfer.backends.packed.layers.linear import Linear
from sparkinfer.backends.packed.layers.segments import choose_reduce
from sparkinfer.backends.packed.layers.weights import Weights
from sparkinfer.backends.pooling import Pooler
from sparkinfer.models.outputs import Output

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


class Network:
    """The bias of each product that ends in a residual sum is moved into the norm before it.

    The sum is then the product's own accumulation, and a layer is four products, two norms and attention.
    """

    def __init__(self, setup: Setup, weights: Weights) -> None:
        spec = setup.model.spec
        family, config = FAMILIES[spec.config["model_type"]], spec.config
        device, dtype = weights.device, weights.dtype

        def read_norm(name: str, shift: Tensor | float = 0.0) -> Norm:
            return weights.place(weights.read(f"{name}.weight").clone()), weights.place(weights.bias(name) + shift)

        base = "" if spec.output is Output.VECTOR else f"{family.base}."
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
        self.attention = choose_attention(device, dtype, self.width // self._heads, weights.quantized)

        self._pooler = Pooler(setup.model).to(device) if spec.output is Output.VECTOR else None
        pooling = spec.pooling
        self._pools_first = bool(self._pooler and pooling and pooling.modes == ["cls"] and pooling.include_prompt)
        if self._pooler and not self._pools_first:
            self._reduce = choose_reduce(device)
        self._head: list[Linear] = []
        if spec.output is Output.SEQUENCE_LOGITS:
            dense, activation, out = family.sequence_head
            self._head = [weights.head(dense, activation=activation), weights.head(out)]
        elif spec.per_token:
            self._head = [weights.head("classifier" if spec.output is Output.TOKEN_LOGITS else "qa_outputs")]
        first_only = spec.output is Output.SEQUENCE_LOGITS or self._pools_first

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
                    input_norm=read_norm(norm, shift),
                    attention_out=weights.residual_linear(at + family.attention_out),
                    attention_norm=read_norm(at + family.attention_norm, inner),
                    expand=weights.linear(at + family.expand, activation=activation, shift=inner),
                    contract=weights.residual_linear(at + family.contract),
                )
            )
            norm = at + family.output_norm
        self._output_norm = read_norm(norm)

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
        if self._pools_first:
            vectors: Tensor = pooler.finish(x.float())
            return vectors
        return pooler.pool(x, tokens[3], tokens[4], 0, lambda values, how: self._reduce(values, how, layout.bounds))
