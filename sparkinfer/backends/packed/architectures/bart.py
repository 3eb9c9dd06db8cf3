"""BART, and the models of its shape: mBART, Marian, Pegasus, and M2M100, which NLLB is too."""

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
    Sinusoids,
    Stack,
    Vocabulary,
    activation,
)
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import ModelSpec

_EPSILON = 1e-5
_WORDS = ("model.shared", "model.decoder.embed_tokens", "lm_head", "model.encoder.embed_tokens")


def describe(spec: ModelSpec) -> Blueprint:
    config = spec.config
    if spec.output is Output.GENERATED_TOKENS and config["is_encoder_decoder"]:
        vocabulary = Vocabulary(("lm_head", *_WORDS), bias="final_logits_bias")
        return Blueprint(_stack(config, "decoder"), source_stack=_stack(config, "encoder"), vocabulary=vocabulary)
    if (spec.output, config["model_type"]) != (Output.SEQUENCE_LOGITS, "bart"):
        raise Unsupported(f"the packed backend does not run {config['model_type']} for this task")
    # The head reads the last end token, which must then be the last token.
    endings = [template.specials[-1][-1:] for template in (spec.tokenizer.single, spec.tokenizer.pair) if template]
    if any(ending != [config["eos_token_id"]] for ending in endings):
        raise Unsupported("the packed backend classifies with BART only texts that end in its end token")
    return Blueprint(
        _stack(config, "decoder"),
        (Dense("classification_head.dense", "tanh"), Dense("classification_head.out_proj")),
        Reads.LAST,
        source_stack=_stack(config, "encoder"),
        start_id=config["decoder_start_token_id"],
    )


def _stack(config: Config, side: str) -> Stack:
    return stack(config, side, _embeddings(config, side))


def stack(config: Config, side: str, embeddings: Embeddings) -> Stack:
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
    if config["model_type"] in ("bart", "marian"):
        return Stack(embeddings, tuple(layers), norms_first=False)
    final_norm = Norm(f"model.{side}.layer_norm", _EPSILON)
    return Stack(embeddings, tuple(layers), norms_first=True, final_norm=final_norm)


def _embeddings(config: Config, side: str) -> Embeddings:
    embeddings = Embeddings(
        words=(f"model.{side}.embed_tokens", *_WORDS),
        scale=config["d_model"] ** 0.5 if config["scale_embedding"] else 1.0,
        positions=f"model.{side}.embed_positions",
    )
    count, half = config["max_position_embeddings"], config["d_model"] // 2
    if config["model_type"] in ("bart", "mbart"):
        return replace(embeddings, first_position=2, norm=Norm(f"model.{side}.layernorm_embedding", _EPSILON))
    if config["model_type"] == "m2m_100":
        first = config["pad_token_id"] + 1
        sinusoids = Sinusoids(count + first, half - 1)
        return replace(embeddings, sinusoids=sinusoids, first_position=first, padding_id=config["pad_token_id"])
    return replace(embeddings, sinusoids=Sinusoids(count, half))
