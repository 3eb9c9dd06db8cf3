"""Llama, and the causal models of its shape: Mistral, Qwen2, Qwen3 and the first Gemma."""

from sparkinfer.backends.base import Unsupported
from sparkinfer.backends.packed.architectures.bert import base_name
from sparkinfer.backends.packed.architectures.rotary import rotary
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
    Vocabulary,
    activation,
    refuse,
)
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import ModelSpec


def describe(spec: ModelSpec) -> Blueprint:
    config = spec.config
    refuse(config, "use_sliding_window", "use_bidirectional_attention")
    if config.get("is_causal") is False:
        raise Unsupported(f"the packed backend runs {config['model_type']} only with causal attention")
    stack = _stack(config, base_name(spec, "model"))
    match spec.output:
        case Output.VECTOR:
            return Blueprint(stack)
        case Output.SEQUENCE_LOGITS:
            return Blueprint(stack, (Dense("score"),), Reads.LAST, ignored_ending=config["pad_token_id"])
        case Output.TOKEN_LOGITS:
            return Blueprint(stack, (Dense("score"),))
        case Output.GENERATED_TOKENS:
            return Blueprint(stack, vocabulary=Vocabulary(("lm_head", "model.embed_tokens")))
    raise Unsupported(f"the packed backend does not run {config['model_type']} for this task")


def _stack(config: Config, base: str) -> Stack:
    is_gemma = config["model_type"] == "gemma"

    def norm(name: str) -> Norm:
        return Norm(name, config["rms_norm_eps"], root_mean_square=True, weight_offset=float(is_gemma))

    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    scaling = config.get("rope_parameters") or config.get("rope_scaling") or {}
    positions = rotary(
        {**{key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}, **scaling}, head_size
    )
    window = config.get("sliding_window") if config["model_type"] == "mistral" else None
    layers: list[Attention | FeedForward] = []
    for number in range(config["num_hidden_layers"]):
        layer = f"{base}layers.{number}"
        head_norms = norm(f"{layer}.self_attn.q_norm"), norm(f"{layer}.self_attn.k_norm")
        layers += [
            Attention(
                norm=norm(f"{layer}.input_layernorm"),
                projections=tuple(f"{layer}.self_attn.{name}_proj" for name in "qkv"),
                output=f"{layer}.self_attn.o_proj",
                heads=config["num_attention_heads"],
                head_size=head_size,
                key_heads=config["num_key_value_heads"],
                causal=True,
                reach=window - 1 if window else None,
                rotary=positions,
                head_norms=head_norms if config["model_type"] == "qwen3" else None,
            ),
            FeedForward(
                norm=norm(f"{layer}.post_attention_layernorm"),
                expand=(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
                output=f"{layer}.mlp.down_proj",
                activation=activation(config["hidden_act"]),
                gated=True,
            ),
        ]
    embeddings = Embeddings((f"{base}embed_tokens", "lm_head"), scale=config["hidden_size"] ** 0.5 if is_gemma else 1.0)
    return Stack(embeddings, tuple(layers), norms_first=True, final_norm=norm(f"{base}norm"))
