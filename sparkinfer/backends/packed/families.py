"""Where each family of encoders keeps the weights of one and the same layer shape."""

from dataclasses import dataclass, replace

from sparkinfer.models.spec import ModelSpec

ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}


@dataclass(frozen=True)
class Family:
    base: str = "bert"
    """The encoder's name within a model that has a head."""
    layer: str = "encoder.layer.{}"
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    expand: str = "intermediate.dense"
    contract: str = "output.dense"
    output_norm: str = "output.LayerNorm"
    sequence_head: tuple[str, str, str] = ("bert.pooler.dense", "tanh", "classifier")
    positions_follow_padding: bool = False
    # Keys of the configuration.
    width: str = "hidden_size"
    inner_width: str = "intermediate_size"
    layers: str = "num_hidden_layers"
    heads: str = "num_attention_heads"
    activation: str = "hidden_act"


_ROBERTA = replace(
    Family(),
    base="roberta",
    sequence_head=("classifier.dense", "tanh", "classifier.out_proj"),
    positions_follow_padding=True,
)

FAMILIES = {
    "bert": Family(),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": Family(
        base="distilbert",
        layer="transformer.layer.{}",
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        expand="ffn.lin1",
        contract="ffn.lin2",
        output_norm="output_layer_norm",
        sequence_head=("pre_classifier", "relu", "classifier"),
        width="dim",
        inner_width="hidden_dim",
        layers="n_layers",
        heads="n_heads",
        activation="activation",
    ),
}


def obstacle(spec: ModelSpec) -> str | None:
    """What in the model's configuration the packed encoder cannot honour."""
    config = spec.config
    family = FAMILIES.get(config["model_type"])
    if family is None:
        return f"the packed encoder does not know the {config['model_type']} architecture"
    if config[family.activation] not in ACTIVATIONS:
        return f"the packed encoder lacks the activation {config[family.activation]}"
    if (config.get("position_embedding_type") or "absolute") != "absolute":
        return "the packed encoder has only absolute positions"
    for setting in ("auto_map", "is_decoder", "add_cross_attention", "pruned_heads", "quantization_config"):
        if config.get(setting):
            return f"the packed encoder cannot honour {setting}"
    if config.get("is_causal"):
        return "the packed encoder has no causal attention"
    return None
