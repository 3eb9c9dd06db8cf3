"""Works out the spec of a model that classifies or embeds images, or classifies sound."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sparkinfer.errors import ModelError
from sparkinfer.models import sentence_modules
from sparkinfer.models.checked_loading import Loaded
from sparkinfer.models.image_features import image_vectors
from sparkinfer.models.image_processor import (
    PIXELS,
    TORCH_FILTERS,
    StepsProcessor,
    TransformersProcessor,
    sample_images,
)
from sparkinfer.models.loading import cause_of, has_two_towers
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import OWN_POOLING, ImageSteps, ModelSpec, Pooling


def with_media(name: str, spec: ModelSpec, loaded: Loaded, root: Path, target: Path) -> ModelSpec:
    network, [processor] = loaded.network, loaded.other_preprocessors
    if spec.medium == "image":
        spec = replace(spec, image_steps=_image_steps(processor), weight_names=list(network.state_dict()))
    if spec.output is Output.SEQUENCE_LOGITS and not has_two_towers(network.config):
        return replace(spec, labels=[str(network.config.id2label[i]) for i in range(network.config.num_labels)])
    pooling = _pooling(name, loaded, root, target)
    inputs = TransformersProcessor(processor)(sample_images()[0])
    try:
        with torch.inference_mode():
            tensors = {key: torch.from_numpy(values[None]) for key, values in inputs.items()}
            size = image_vectors(network, tensors, pooling.modes).shape[1]
    except Exception as error:
        raise ModelError(f"{name} gives no vector for an image: {cause_of(error)} Run it with pipeline_udf.") from error
    return replace(spec, output=Output.VECTOR, pooling=replace(pooling, size=size))


def _pooling(name: str, loaded: Loaded, root: Path, target: Path) -> Pooling:
    kinds = [kind for kind, _ in sentence_modules.modules(root)[1:]]
    if "Pooling" in kinds and not has_two_towers(loaded.config) and "Dense" not in kinds:
        return replace(sentence_modules.export(root, target), unsupported=[])
    if set(kinds) - {"Normalize"}:
        raise ModelError(f"{name} reads images, and then has {', '.join(kinds)}. Run it with sentence-transformers.")
    # A dense pooler is a part of pre-training's head, and a classifier's checkpoint lacks it.
    has_dense_pooler = any(key.startswith("pooler.dense") for key in loaded.network.state_dict())
    by_class_token = has_dense_pooler or any(key.startswith("pooler.") for key in loaded.missing)
    return Pooling(["cls" if by_class_token else OWN_POOLING], steps=["normalize"] * len(kinds))


def _image_steps(processor: Any) -> ImageSteps | None:
    """A processor may have steps of its own in Python, so ours have to prove that they give the same."""
    images = sample_images()
    expected = list(map(TransformersProcessor(processor), images))

    def agrees(steps: ImageSteps) -> bool:
        return all(
            theirs.keys() == {PIXELS}
            and theirs[PIXELS].shape == (3, *steps.size)
            and np.allclose(StepsProcessor(steps)(image)[PIXELS], theirs[PIXELS], rtol=0, atol=1e-5)
            for image, theirs in zip(images, expected, strict=True)
        )

    if PIXELS not in expected[0]:
        return None
    settings = json.loads(processor.to_json_string())
    return next(filter(agrees, _candidates(settings, list(expected[0][PIXELS].shape[-2:]))), None)


def _candidates(settings: dict[str, Any], size: list[int]) -> Iterator[ImageSteps]:
    declared, resample = settings.get("size"), settings.get("resample")
    if not isinstance(declared, dict) or not isinstance(resample, int):
        return
    resized = [declared["height"], declared["width"]] if declared.get("height") else size
    edge = declared.get("shortest_edge") or 0
    steps = ImageSteps(size, resized, 0, resample)
    if settings.get("do_rescale"):
        steps = replace(steps, scale=settings["rescale_factor"])
    if settings.get("do_normalize"):
        mean, std = (np.broadcast_to(settings[key], 3).tolist() for key in ("image_mean", "image_std"))
        steps = replace(steps, mean=mean, std=std)
    ways = [steps] * (resized[0] >= size[0] and resized[1] >= size[1])
    for shortest in {edge, int(edge / (settings.get("crop_pct") or 1))}:
        if shortest >= max(size) and not declared.get("longest_edge"):
            ways.append(replace(steps, resized=None, shortest_edge=shortest))
    yield from ways
    if resample in TORCH_FILTERS:
        yield from (replace(way, resizes_with="torch") for way in ways)
