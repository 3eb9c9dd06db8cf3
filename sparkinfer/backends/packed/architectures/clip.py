"""CLIP and SigLIP: the tower for images, and the tower for text."""

from dataclasses import replace

from sparkinfer.backends.base import Unsupported
from sparkinfer.backends.packed.architectures.vit import classifier
from sparkinfer.backends.packed.blueprint import (
    Attention,
    Blueprint,
    Config,
    Dense,
    Embeddings,
    FeedForward,
    Norm,
    Reads,
    Rescaled,
    Stack,
    activation,
)
from sparkinfer.backends.packed.vision_blueprint import AttentionPooling, Patches, VisionTransformer, require_size
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import ModelSpec

_QUICK_GELU = 1.702
"""CLIP's activation is `x * sigmoid(1.702 x)`, which is SiLU between layers that are scaled up and down by this."""


def clip_images(spec: ModelSpec) -> VisionTransformer:
    config = spec.config["vision_config"]
    tower = _image_tower(spec)
    norm = Norm("vision_model.pre_layrnorm", config["layer_norm_eps"])
    patches = replace(tower.patches, class_token="vision_model.embeddings.class_embedding", norm=norm)
    if spec.output is Output.VECTOR:
        return replace(tower, patches=patches, pooling=("cls",), head=(Dense("visual_projection"),))
    return replace(tower, patches=patches, pooling=("mean_after_cls",), stack=replace(tower.stack, final_norm=None))


def siglip_images(spec: ModelSpec) -> VisionTransformer:
    config, tower, head = spec.config["vision_config"], _image_tower(spec), "vision_model.head"
    if spec.output is not Output.VECTOR:
        return tower
    feed_forward = _feed_forward(config, head, "layernorm")
    pooling = AttentionPooling(f"{head}.probe", f"{head}.attention", config["num_attention_heads"], feed_forward)
    return replace(tower, pooling=pooling, rescaled=tower.rescaled + _rescaled(config, (feed_forward,)))


def text(spec: ModelSpec) -> Blueprint:
    config, is_clip = spec.config, not spec.pads_to_window
    ending = spec.tokenizer.single.specials[-1]
    # CLIP reads its end token. Early configurations name 2 for it, and then it reads the highest id.
    if is_clip and (len(ending) != 1 or config["eos_token_id"] not in (2, ending[0])):
        raise Unsupported("the tokenizer does not end a text with the token that the model reads")
    words, positions = (f"text_model.embeddings.{name}_embedding" for name in ("token", "position"))
    stack = _stack(config, "text_model", "final_layer_norm", causal=is_clip)
    stack = replace(stack, embeddings=Embeddings((words,), positions=positions))
    head = Dense("text_projection" if is_clip else "text_model.head")
    return Blueprint(stack, (head,), Reads.LAST, rescaled=_rescaled(config, stack.layers))


def _image_tower(spec: ModelSpec) -> VisionTransformer:
    config, embeddings = spec.config["vision_config"], "vision_model.embeddings"
    require_size(spec, config["image_size"])
    patches = Patches(f"{embeddings}.patch_embedding", f"{embeddings}.position_embedding.weight")
    stack = _stack(config, "vision_model", "post_layernorm", causal=False)
    return VisionTransformer(patches, stack, ("mean",), classifier(spec), _rescaled(config, stack.layers))


def _stack(config: Config, base: str, final_norm: str, causal: bool) -> Stack:
    epsilon, heads, layers = config["layer_norm_eps"], config["num_attention_heads"], list[Attention | FeedForward]()
    for number in range(config["num_hidden_layers"]):
        layer = f"{base}.encoder.layers.{number}"
        *projections, output = (f"{layer}.self_attn.{name}_proj" for name in ("q", "k", "v", "out"))
        norm, size = Norm(f"{layer}.layer_norm1", epsilon), config["hidden_size"] // heads
        layers.append(Attention(norm, tuple(projections), output, heads, size, causal=causal))
        layers.append(_feed_forward(config, layer, "layer_norm2"))
    return Stack(None, tuple(layers), norms_first=True, final_norm=Norm(f"{base}.{final_norm}", epsilon))


def _feed_forward(config: Config, layer: str, norm: str) -> FeedForward:
    activate = activation("silu" if config["hidden_act"] == "quick_gelu" else config["hidden_act"])
    normalize = Norm(f"{layer}.{norm}", config["layer_norm_eps"])
    return FeedForward(normalize, (f"{layer}.mlp.fc1",), f"{layer}.mlp.fc2", activate)


def _rescaled(config: Config, layers: tuple[Attention | FeedForward, ...]) -> tuple[Rescaled, ...]:
    quick = [layer for layer in layers if isinstance(layer, FeedForward) and config["hidden_act"] == "quick_gelu"]
    up = (Rescaled(layer.expand[0], _QUICK_GELU) for layer in quick)
    return *up, *(Rescaled(layer.output, 1 / _QUICK_GELU, with_bias=False) for layer in quick)
