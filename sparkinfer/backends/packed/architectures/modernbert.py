"""ModernBERT: rotary positions, gated layers, and attention that is mostly local."""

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
    activation,
    refuse,
)
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import ModelSpec


def describe(spec: ModelSpec) -> Blueprint:
    base, config = base_name(spec, "model"), spec.config
    refuse(config, "is_causal", "rope_scaling")
    epsilon, heads = config["norm_eps"], config["num_attention_heads"]
    head_size = config["hidden_size"] // heads
    layers: list[Attention | FeedForward] = []
    for number in range(config["num_hidden_layers"]):
        layer, local = f"{base}layers.{number}", _is_local(config, number)
        layers += [
            Attention(
                norm=Norm(f"{layer}.attn_norm", epsilon) if number else None,
                projections=(f"{layer}.attn.Wqkv",),
                output=f"{layer}.attn.Wo",
                heads=heads,
                head_size=head_size,
                reach=config["local_attention"] // 2 if local else None,
                rotary=rotary(_rotary_settings(config, local), head_size),
            ),
            FeedForward(
                norm=Norm(f"{layer}.mlp_norm", epsilon),
                expand=(f"{layer}.mlp.Wi",),
                output=f"{layer}.mlp.Wo",
                activation=activation(config["hidden_activation"]),
                gated=True,
            ),
        ]
    embeddings = Embeddings((f"{base}embeddings.tok_embeddings",), norm=Norm(f"{base}embeddings.norm", epsilon))
    stack = Stack(embeddings, tuple(layers), norms_first=True, final_norm=Norm(f"{base}final_norm", epsilon))
    if spec.output is Output.VECTOR:
        return Blueprint(stack)
    head = (
        Dense("head.dense", activation(config["classifier_activation"])),
        Norm("head.norm", epsilon),
        Dense("classifier"),
    )
    if spec.output is Output.SEQUENCE_LOGITS:
        return Blueprint(stack, head, Reads.MEAN if config["classifier_pooling"] == "mean" else Reads.FIRST)
    return Blueprint(stack, head)


def _is_local(config: Config, number: int) -> bool:
    if config.get("layer_types"):
        return bool(config["layer_types"][number] == "sliding_attention")
    return bool(number % config["global_attn_every_n_layers"])


def _rotary_settings(config: Config, local: bool) -> Config:
    if config.get("rope_parameters"):
        return dict(config["rope_parameters"]["sliding_attention" if local else "full_attention"])
    return {"rope_theta": (local and config["local_rope_theta"]) or config["global_rope_theta"]}
