"""MPNet: BERT with a bias for each distance."""

from dataclasses import replace

from sparkinfer.backends.packed.architectures import bert
from sparkinfer.backends.packed.blueprint import Attention, Blueprint, BucketedBias, Dense, FeedForward, Norm, Stack
from sparkinfer.models.spec import ModelSpec


def describe(spec: ModelSpec) -> Blueprint:
    base, config = bert.base_name(spec, "mpnet"), spec.config
    # transformers fixes the padding token and the buckets, whatever the configuration says.
    embeddings = replace(bert.embeddings(config, base), types=None, padding_id=1, first_position=2)
    bias = BucketedBias(f"{base}encoder.relative_attention_bias", buckets=32, max_distance=128)
    layers: list[Attention | FeedForward] = []
    for number in range(config["num_hidden_layers"]):
        layer = f"{base}encoder.layer.{number}"
        attention = replace(
            bert.attention(config, layer),
            norm=Norm(f"{layer}.attention.LayerNorm", config["layer_norm_eps"]),
            projections=tuple(f"{layer}.attention.attn.{name}" for name in "qkv"),
            output=f"{layer}.attention.attn.o",
            bias=bias,
        )
        layers += [attention, bert.feed_forward(config, layer)]
    stack = Stack(embeddings, tuple(layers), norms_first=False)
    return bert.with_head(spec, stack, Dense("classifier.dense", "tanh"), Dense("classifier.out_proj"))
