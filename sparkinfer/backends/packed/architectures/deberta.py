"""DeBERTa-v3: BERT with disentangled attention in place of absolute positions."""

from dataclasses import replace

from sparkinfer.backends.base import Unsupported
from sparkinfer.backends.packed.architectures import bert
from sparkinfer.backends.packed.blueprint import (
    Attention,
    Blueprint,
    Config,
    Dense,
    DisentangledBias,
    FeedForward,
    Norm,
    Stack,
    activation,
    refuse,
)
from sparkinfer.models.spec import ModelSpec


def describe(spec: ModelSpec) -> Blueprint:
    base, config = bert.base_name(spec, "deberta"), spec.config
    refuse(config, "conv_kernel_size", "position_biased_input", "type_vocab_size")
    bias = _bias(config, base)
    layers: list[Attention | FeedForward] = []
    for number in range(config["num_hidden_layers"]):
        layer = f"{base}encoder.layer.{number}"
        attention = bert.attention(config, layer)
        head_size = config.get("attention_head_size") or attention.head_size
        attention = replace(
            attention,
            projections=tuple(f"{name}_proj" for name in attention.projections),
            head_size=head_size,
            scale=(3 * head_size) ** -0.5,
            bias=bias,
        )
        layers += [attention, bert.feed_forward(config, layer)]
    stack = Stack(replace(bert.embeddings(config, base), positions=None, types=None), tuple(layers), norms_first=False)
    return bert.with_head(
        spec, stack, Dense("pooler.dense", activation(config["pooler_hidden_act"])), Dense("classifier")
    )


def _bias(config: Config, base: str) -> DisentangledBias:
    if not (
        config["relative_attention"]
        and config.get("share_att_key")
        and config.get("position_buckets", 0) > 0
        and set(config["pos_att_type"] or ()) == {"c2p", "p2c"}
        and config.get("embedding_size", config["hidden_size"]) == config["hidden_size"]
    ):
        raise Unsupported("the packed backend runs DeBERTa only with the attention and embeddings of its version 3")
    normalized = "layer_norm" in config.get("norm_rel_ebd", "").lower()
    declared = config["max_relative_positions"]
    return DisentangledBias(
        table=f"{base}encoder.rel_embeddings",
        norm=Norm(f"{base}encoder.LayerNorm", config["layer_norm_eps"]) if normalized else None,
        buckets=config["position_buckets"],
        max_distance=declared if declared > 0 else config["max_position_embeddings"],
    )
