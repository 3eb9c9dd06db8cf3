"""The architectures that the packed backend knows, each as a function from a configuration to a blueprint."""

from collections.abc import Callable
from dataclasses import replace

from sparkinfer.backends.base import Unsupported
from sparkinfer.backends.packed.architectures import bart, bert, deberta, distilbert, gpt2, llama, modernbert, mpnet, t5
from sparkinfer.backends.packed.blueprint import Blueprint, Reads, refuse
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import ModelSpec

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
}
_POOLED_TOKEN = {"cls": Reads.FIRST, "lasttoken": Reads.LAST}


def describe(spec: ModelSpec) -> Blueprint:
    """Raises `Unsupported` for whatever in the model's configuration a blueprint cannot express."""
    model_type = spec.config["model_type"]
    if model_type not in _BY_MODEL_TYPE:
        raise Unsupported(f"the packed backend does not know the {model_type} architecture")
    refuse(spec.config, "auto_map", "add_cross_attention", "pruned_heads", "quantization_config")
    blueprint = _BY_MODEL_TYPE[model_type](spec)
    pooling = spec.pooling if spec.output is Output.VECTOR else None
    if pooling and len(pooling.modes) == 1 and pooling.include_prompt:
        return replace(blueprint, reads=_POOLED_TOKEN.get(pooling.modes[0], Reads.EVERY))
    return blueprint
