"""T5, with its gated versions and mT5."""

from sparkinfer.backends.base import Unsupported
from sparkinfer.backends.packed.blueprint import (
    Attention,
    Blueprint,
    BucketedBias,
    Config,
    Embeddings,
    FeedForward,
    Norm,
    Stack,
    Vocabulary,
    activation,
)
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import ModelSpec

_WORDS = ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")


def describe(spec: ModelSpec) -> Blueprint:
    config = spec.config
    if spec.output is Output.VECTOR:
        return Blueprint(_stack(config, "encoder"))
    if spec.output is not Output.GENERATED_TOKENS:
        raise Unsupported("the packed backend runs T5 only to generate or to embed")
    vocabulary = Vocabulary(("lm_head", *_WORDS), scale=config["d_model"] ** -0.5 if _scales_output(config) else 1.0)
    return Blueprint(_stack(config, "decoder"), source_stack=_stack(config, "encoder"), vocabulary=vocabulary)


def _scales_output(config: Config) -> bool:
    """transformers 4 scales where the tables are tied. Version 5 calls every T5's tied, and never scales mT5."""
    if config["transformers_version"].startswith("4."):
        return bool(config["tie_word_embeddings"])
    return config["model_type"] == "t5" and bool(config["scale_decoder_outputs"])


def _stack(config: Config, side: str) -> Stack:
    def norm(name: str) -> Norm:
        return Norm(name, config["layer_norm_epsilon"], root_mean_square=True)

    def attention(layer: str, bias: BucketedBias | None) -> Attention:
        name = f"{layer}.{'SelfAttention' if bias else 'EncDecAttention'}"
        return Attention(
            norm=norm(f"{layer}.layer_norm"),
            projections=(f"{name}.q", f"{name}.k", f"{name}.v"),
            output=f"{name}.o",
            heads=config["num_heads"],
            head_size=config["d_kv"],
            scale=1.0,
            causal=bool(bias and bias.causal),
            bias=bias,
            reads_source=bias is None,
        )

    bias = BucketedBias(
        f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
        config["relative_attention_num_buckets"],
        config["relative_attention_max_distance"],
        causal=side == "decoder",
    )
    layers: list[Attention | FeedForward] = []
    for number in range(config["num_decoder_layers" if side == "decoder" else "num_layers"]):
        block = f"{side}.block.{number}.layer"
        layers.append(attention(f"{block}.0", bias))
        if side == "decoder":
            layers.append(attention(f"{block}.1", None))
        layer = f"{block}.{2 if side == 'decoder' else 1}"
        expand = ("wi_0", "wi_1") if config["is_gated_act"] else ("wi",)
        layers.append(
            FeedForward(
                norm=norm(f"{layer}.layer_norm"),
                expand=tuple(f"{layer}.DenseReluDense.{name}" for name in expand),
                output=f"{layer}.DenseReluDense.wo",
                activation=activation(config["dense_act_fn"]),
                gated=config["is_gated_act"],
            )
        )
    embeddings = Embeddings((f"{side}.embed_tokens", *_WORDS))
    return Stack(embeddings, tuple(layers), norms_first=True, final_norm=norm(f"{side}.final_layer_norm"))
