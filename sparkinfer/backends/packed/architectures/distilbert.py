"""DistilBERT."""

from sparkinfer.backends.packed.architectures.bert import base_name, with_head
from sparkinfer.backends.packed.blueprint import (
    Attention,
    Blueprint,
    Dense,
    Embeddings,
    FeedForward,
    Norm,
    Stack,
    activation,
)
from sparkinfer.models.spec import ModelSpec

_EPSILON = 1e-12


def describe(spec: ModelSpec) -> Blueprint:
    base, config = base_name(spec, "distilbert"), spec.config
    embeddings = Embeddings(
        words=(f"{base}embeddings.word_embeddings",),
        positions=f"{base}embeddings.position_embeddings",
        norm=Norm(f"{base}embeddings.LayerNorm", _EPSILON),
    )
    layers: list[Attention | FeedForward] = []
    for number in range(config["n_layers"]):
        layer = f"{base}transformer.layer.{number}"
        layers += [
            Attention(
                norm=Norm(f"{layer}.sa_layer_norm", _EPSILON),
                projections=tuple(f"{layer}.attention.{name}_lin" for name in "qkv"),
                output=f"{layer}.attention.out_lin",
                heads=config["n_heads"],
                head_size=config["dim"] // config["n_heads"],
            ),
            FeedForward(
                norm=Norm(f"{layer}.output_layer_norm", _EPSILON),
                expand=(f"{layer}.ffn.lin1",),
                output=f"{layer}.ffn.lin2",
                activation=activation(config["activation"]),
            ),
        ]
    stack = Stack(embeddings, tuple(layers), norms_first=False)
    return with_head(spec, stack, Dense("pre_classifier", "relu"), Dense("classifier"))
