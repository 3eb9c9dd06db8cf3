"""BERT, and the encoders that name their layers as it does."""

from collections.abc import Iterator
from dataclasses import replace

from sparkinfer.backends.base import Unsupported
from sparkinfer.backends.packed.blueprint import (
    Attention,
    Blueprint,
    Config,
    Dense,
    Embeddings,
    FeedForward,
    Norm,
    Reads,
    Stack,
    activation,
    refuse,
)
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import ModelSpec


def bert(spec: ModelSpec) -> Blueprint:
    base = base_name(spec, "bert")
    stack = Stack(embeddings(spec.config, base), tuple(layers(spec.config, base)), norms_first=False)
    return with_head(spec, stack, Dense("bert.pooler.dense", "tanh"), Dense("classifier"))


def roberta(spec: ModelSpec) -> Blueprint:
    base, padding = base_name(spec, "roberta"), spec.config["pad_token_id"]
    embedded = replace(embeddings(spec.config, base), padding_id=padding, first_position=padding + 1)
    stack = Stack(embedded, tuple(layers(spec.config, base)), norms_first=False)
    return with_head(spec, stack, Dense("classifier.dense", "tanh"), Dense("classifier.out_proj"))


def electra(spec: ModelSpec) -> Blueprint:
    base, config = base_name(spec, "electra"), spec.config
    embedded = embeddings(config, base)
    if config["embedding_size"] != config["hidden_size"]:
        embedded = replace(embedded, projection=f"{base}embeddings_project")
    stack = Stack(embedded, tuple(layers(config, base)), norms_first=False)
    return with_head(spec, stack, Dense("classifier.dense", "gelu"), Dense("classifier.out_proj"))


def base_name(spec: ModelSpec, name: str) -> str:
    """What stands before the encoder's weights. A model without a head has nothing there."""
    return "" if spec.output is Output.VECTOR else f"{name}."


def embeddings(config: Config, base: str) -> Embeddings:
    if (config.get("position_embedding_type") or "absolute") != "absolute":
        raise Unsupported(f"the packed backend lacks {config['position_embedding_type']} positions")
    return Embeddings(
        words=(f"{base}embeddings.word_embeddings",),
        positions=f"{base}embeddings.position_embeddings",
        types=f"{base}embeddings.token_type_embeddings",
        norm=Norm(f"{base}embeddings.LayerNorm", config["layer_norm_eps"]),
    )


def layers(config: Config, base: str) -> Iterator[Attention | FeedForward]:
    for number in range(config["num_hidden_layers"]):
        yield attention(config, f"{base}encoder.layer.{number}")
        yield feed_forward(config, f"{base}encoder.layer.{number}")


def attention(config: Config, layer: str) -> Attention:
    return Attention(
        norm=Norm(f"{layer}.attention.output.LayerNorm", config["layer_norm_eps"]),
        projections=tuple(f"{layer}.attention.self.{name}" for name in ("query", "key", "value")),
        output=f"{layer}.attention.output.dense",
        heads=config["num_attention_heads"],
        head_size=config["hidden_size"] // config["num_attention_heads"],
    )


def feed_forward(config: Config, layer: str) -> FeedForward:
    return FeedForward(
        norm=Norm(f"{layer}.output.LayerNorm", config["layer_norm_eps"]),
        expand=(f"{layer}.intermediate.dense",),
        output=f"{layer}.output.dense",
        activation=activation(config["hidden_act"]),
    )


def with_head(spec: ModelSpec, stack: Stack, *sequence_head: Dense) -> Blueprint:
    refuse(spec.config, "is_decoder", "is_causal")
    match spec.output:
        case Output.SEQUENCE_LOGITS:
            return Blueprint(stack, sequence_head, Reads.FIRST)
        case Output.TOKEN_LOGITS:
            return Blueprint(stack, (Dense("classifier"),))
        case Output.SPAN_LOGITS:
            return Blueprint(stack, (Dense("qa_outputs"),))
        case Output.VECTOR:
            return Blueprint(stack)
    raise Unsupported(f"the packed backend runs {spec.config['model_type']} only as an encoder")
