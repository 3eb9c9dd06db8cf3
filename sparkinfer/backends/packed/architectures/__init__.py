"""The architectures that the packed backend knows, each as a function from a configuration to a blueprint."""

from collections.abc import Callable, Collection
from dataclasses import replace

from sparkinfer.backends.base import Unsupported
from sparkinfer.backends.packed.architectures import (
    bart,
    bert,
    clip,
    deberta,
    distilbert,
    gpt2,
    llama,
    modernbert,
    mpnet,
    resnet,
    t5,
    vit,
    whisper,
)
from sparkinfer.backends.packed.blueprint import Blueprint, Reads, refuse
from sparkinfer.backends.packed.vision_blueprint import ResidualNetwork, VisionTransformer
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import OWN_POOLING, ModelSpec

_BY_MODEL_TYPE: dict[str, Callable[[ModelSpec], Blueprint]] = {
    "bert": bert.bert,
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), bert.roberta),
    "electra": bert.electra,
    "distilbert": distilbert.describe,
    "mpnet": mpnet.describe,
    "deberta-v2": deberta.describe,
    "modernbert": modernbert.describe,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma"), llama.describe),
    "gpt2": gpt2.describe,
    **dict.fromkeys(("t5", "mt5"), t5.describe),
    **dict.fromkeys(("bart", "mbart", "marian", "pegasus", "m2m_100"), bart.describe),
    "whisper": whisper.describe,
    **dict.fromkeys(("clip_text_model", "siglip_text_model"), clip.text),
}
_VISION: dict[str, Callable[[ModelSpec], VisionTransformer | ResidualNetwork]] = {
    "vit": vit.vit,
    "dinov2": vit.dinov2,
    "clip": clip.clip_images,
    "siglip": clip.siglip_images,
    "resnet": resnet.describe,
}
_POOLED_TOKEN = {"cls": Reads.FIRST, "lasttoken": Reads.LAST}


def describe(spec: ModelSpec) -> Blueprint:
    """Raises `Unsupported` for whatever in the model's configuration a blueprint cannot express."""
    blueprint = _BY_MODEL_TYPE[_known_type(spec, _BY_MODEL_TYPE)](spec)
    pooling = spec.pooling if spec.output is Output.VECTOR else None
    if pooling and pooling.modes != [OWN_POOLING] and len(pooling.modes) == 1 and pooling.include_prompt:
        return replace(blueprint, reads=_POOLED_TOKEN.get(pooling.modes[0], Reads.EVERY))
    return blueprint


def describe_vision(spec: ModelSpec) -> VisionTransformer | ResidualNetwork:
    """As `describe`, for a model of images."""
    return _VISION[_known_type(spec, _VISION)](spec)


def check_architecture(spec: ModelSpec) -> None:
    """Raises `Unsupported` unless the model has a blueprint."""
    (describe_vision if spec.medium == "image" else describe)(spec)


def _known_type(spec: ModelSpec, known: Collection[str]) -> str:
    model_type: str = spec.config["model_type"]
    if model_type not in known:
        raise Unsupported(f"the packed backend does not know the {model_type} architecture")
    refuse(spec.config, "auto_map", "add_cross_attention", "pruned_heads", "quantization_config")
    return model_type
