"""The vectors of transformers' vision models, and of those that have a tower for images and one for text."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sparkinfer.errors import ModelError
from sparkinfer.models.loading import has_two_towers, load_auto_tokenizer, load_network
from sparkinfer.models.outputs import Output
from sparkinfer.models.patch_pooling import as_tokens, pool_patches
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import OWN_POOLING


def image_vectors(network: Any, inputs: Mapping[str, Tensor], modes: Sequence[str]) -> Tensor:
    """In float32, with the poolings of `modes` side by side."""
    if has_two_towers(network.config):
        return _projected(network.get_image_features(**inputs))
    outputs = network(**inputs, return_dict=True)
    own = next((outputs[name] for name in ("image_embeds", "pooler_output") if name in outputs), None)
    if modes == [OWN_POOLING] and own is not None:
        vectors: Tensor = own.flatten(1).float()
        return vectors
    tokens = as_tokens(outputs["last_hidden_state"])
    return pool_patches(tokens, ["mean"] if modes == [OWN_POOLING] else modes)


def text_vectors(network: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    return _projected(network.get_text_features(**inputs))


@torch.inference_mode()
def label_weights(model: Model, texts: list[str]) -> tuple[Any, float]:
    """A matrix with a row for each text, and a bias, which give the logits of an image's vector of length 1."""
    network = load_network(model.folder, Output.VECTOR, model.trust_remote_code, torch.float32)
    if not (hasattr(network, "logit_scale") or hasattr(network, "temperature")):
        raise ModelError("This model has no scale for its scores. Run it with pipeline_udf.")
    scale = network.logit_scale.exp() if hasattr(network, "logit_scale") else 1 / network.temperature
    tokenizer, tower = load_auto_tokenizer(model.folder, model.trust_remote_code), model.spec.text_tower
    assert tower is not None
    vectors = []
    for start in range(0, len(texts), 64):
        padding = "max_length" if tower.pads_to_window else True
        inputs = tokenizer(texts[start : start + 64], padding=padding, max_length=tower.window, truncation=True)
        vectors.append(text_vectors(network, inputs.convert_to_tensors("pt")))
    weights = torch.nn.functional.normalize(torch.cat(vectors), dim=1) * scale
    return weights.numpy(), float(getattr(network, "logit_bias", 0))


def _projected(features: Any) -> Tensor:
    """transformers 5 gives a whole output, where 4 gave the vectors."""
    return (features if isinstance(features, Tensor) else features.pooler_output).float()
