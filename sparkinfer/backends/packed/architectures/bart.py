"""BART."""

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
)
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import ModelSpec

_EPSILON = 1e-5


def describe(spec: ModelSpec) -> Blueprint:
    config = spec.config
    # The head reads the last end token, which must then be the last token.
    endings = [template.specials[-1][-1:] for template in (spec.tokenizer.single, spec.tokenizer.pair) if template]
    if spec.output is not Output.SEQUENCE_LOGITS or any(ending != [config["eos_token_id"]] for ending in endings):
        raise Unsupported("the packed backend runs BART only to classify texts that end in its end token")
    return Blueprint(
        _stack(config, "decoder"),
        (Dense("classification_head.dense", "tanh"), Dense("classification_head.out_proj")),
        Reads.LAST,
        source_stack=_stack(config, "encoder"),
        start_id=config["decoder_start_token_id"],
    )


def _stack(config: Config, side: str) -> Stack:
    def attention(name: str, causal: bool = False, reads_source: bool = False) -> Attention:
        return Attention(
            norm=Norm(f"{name}_layer_norm", _EPSILON),
            projections=tuple(f"{name}.{part}_proj" for part in "qkv"),
            output=f"{name}.out_proj",
            heads=config[f"{side}_attention_heads"],
            head_size=config["d_model"] // config[f"{side}_attention_heads"],
            causal=causal,
            reads_source=reads_source,
        )

    layers: list[Attention | FeedForward] = []
    for number in range(config[f"{side}_layers"]):
        layer = f"model.{side}.layers.{number}"
        layers.append(attention(f"{layer}.self_attn", causal=side == "decoder"))
        if side == "decoder":
            layers.append(attention(f"{layer}.encoder_attn", reads_source=True))
        norm = Norm(f"{layer}.final_layer_norm", _EPSILON)
        layers.append(FeedForward(norm, (f"{layer}.fc1",), f"{layer}.fc2", activation(config["activation_function"])))
    embeddings = Embeddings(
        words=(
            f"model.{side}.embed_tokens",
            "model.shared",
            "model.encoder.embed_tokens",
            "model.decoder.embed_tokens",
        ),
        scale=config["d_model"] ** 0.5 if config["scale_embedding"] else 1.0,
        positions=f"model.{side}.embed_positions",
        first_position=2,
        norm=Norm(f"model.{side}.layernorm_embedding", _EPSILON),
    )
    return Stack(embeddings, tuple(layers), norms_first=False)
