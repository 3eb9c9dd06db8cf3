"""The vision transformer, ViT, and DINOv2."""

from collections.abc import Iterator

from sparkinfer.backends.base import Unsupported
from sparkinfer.backends.packed.architectures.bert import base_name
from sparkinfer.backends.packed.blueprint import Attention, Dense, FeedForward, Norm, Rescaled, Stack, activation
from sparkinfer.backends.packed.vision_blueprint import Patches, VisionTransformer, pooling_modes, require_size, spelt
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import ModelSpec

# Each as transformers 4 spells it, and as 5 does.
_ATTENTION = (
    ("attention.attention.query", "attention.attention.key", "attention.attention.value", "attention.output.dense"),
    ("attention.q_proj", "attention.k_proj", "attention.v_proj", "attention.o_proj"),
)
_PLAIN = (("intermediate.dense", "output.dense"), ("mlp.fc1", "mlp.fc2"))
_GATED = (("mlp.weights_in", "mlp.weights_out"), ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"))


def vit(spec: ModelSpec) -> VisionTransformer:
    require_size(spec, spec.config["image_size"])
    base = base_name(spec, "vit")
    stack = _stack(spec, base, "layernorm_before", "layernorm_after")
    return VisionTransformer(_patches(base, stretches=False), stack, pooling_modes(spec, "cls"), classifier(spec))


def dinov2(spec: ModelSpec) -> VisionTransformer:
    if spec.image_steps is None:
        raise Unsupported("the model's processor does not give images of one size")
    base = base_name(spec, "dinov2")
    stack = _stack(spec, base, "norm1", "norm2")
    scales = (f"{layer}.layer_scale{number}.lambda1" for layer in _layers(spec, base) for number in (1, 2))
    rescaled = tuple(Rescaled(layer.output, scale) for layer, scale in zip(stack.layers, scales, strict=True))
    pooling = pooling_modes(spec, "cls") if spec.output is Output.VECTOR else ("cls", "mean_after_cls")
    return VisionTransformer(_patches(base, stretches=True), stack, pooling, classifier(spec), rescaled)


def classifier(spec: ModelSpec, name: str = "classifier") -> tuple[Dense, ...]:
    return () if spec.output is Output.VECTOR else (Dense(name),)


def _patches(base: str, stretches: bool) -> Patches:
    names = ("patch_embeddings.projection", "position_embeddings", "cls_token")
    projection, positions, class_token = (f"{base}embeddings.{name}" for name in names)
    return Patches(projection, positions, class_token, stretches=stretches)


def _layers(spec: ModelSpec, base: str) -> Iterator[str]:
    folder = "layers" if any(name.startswith(f"{base}layers.") for name in spec.weight_names) else "encoder.layer"
    return (f"{base}{folder}.{number}" for number in range(spec.config["num_hidden_layers"]))


def _stack(spec: ModelSpec, base: str, first_norm: str, second_norm: str) -> Stack:
    config, layers = spec.config, list[Attention | FeedForward]()
    epsilon, heads, gated = config["layer_norm_eps"], config["num_attention_heads"], bool(config.get("use_swiglu_ffn"))
    for layer in _layers(spec, base):
        *projections, output = spelt(spec, layer, *_ATTENTION)
        norm = Norm(f"{layer}.{first_norm}", epsilon)
        layers.append(Attention(norm, tuple(projections), output, heads, config["hidden_size"] // heads))
        *expand, output = spelt(spec, layer, *(_GATED if gated else _PLAIN))
        norm, activate = Norm(f"{layer}.{second_norm}", epsilon), activation("silu" if gated else config["hidden_act"])
        layers.append(FeedForward(norm, tuple(expand), output, activate, gated))
    return Stack(None, tuple(layers), norms_first=True, final_norm=Norm(f"{base}layernorm", epsilon))
