"""Watches a pipeline's model at half precision. The pipeline itself would turn an overflow into a plausible answer."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparkinfer.backends.probe import TEXTS
from sparkinfer.models.spec import ModelSpec
from sparkinfer.sequences import Array


@contextmanager
def watching_for_overflows(network: nn.Module, rows: int) -> Iterator[Array]:
    """Gives a mark for each row, which is set if an output is not finite.

    The pipeline gets the outputs in float32, since some of its steps cannot take bfloat16.
    """
    overflowed = np.zeros(rows, bool)

    def watch(_network: nn.Module, _inputs: object, outputs: Any) -> None:
        for name, tensor in _floating(outputs).items():
            by_row = tensor.reshape(rows if tensor.shape[:1] == (rows,) else 1, -1)
            overflowed[:] |= ~by_row.isfinite().all(1).cpu().numpy()
            if isinstance(outputs, MutableMapping):
                outputs[name] = tensor.float()

    with network.register_forward_hook(watch):
        yield overflowed


def probe_outputs(pipeline: Any, spec: ModelSpec) -> Array:
    """The model's first output, such as its logits, while the whole pipeline runs on a made-up input."""
    seen: list[Tensor] = []

    def record(_network: nn.Module, _inputs: object, outputs: Any) -> None:
        seen.append(next(iter(_floating(outputs).values())).float().flatten().cpu())

    labels = {"candidate_labels": ["a dog", "a train"]} if str(spec.pipeline).startswith("zero-shot") else {}
    with watching_for_overflows(pipeline.model, 1) as overflowed, pipeline.model.register_forward_hook(record):
        pipeline(_probe_input(pipeline, spec), **labels)
    return np.full(1, np.nan) if overflowed.any() else torch.cat(seen).numpy()


def _probe_input(pipeline: Any, spec: ModelSpec) -> Any:
    if spec.medium == "text":
        return f"{pipeline.tokenizer.mask_token} {TEXTS[-1]}" if spec.pipeline == "fill-mask" else TEXTS[-1]
    random = np.random.default_rng(0)
    if spec.medium == "audio":
        seconds = np.linspace(0, 1, pipeline.feature_extractor.sampling_rate)
        return (0.3 * np.sin(3000 * seconds**2) + random.normal(0, 0.03, len(seconds))).astype(np.float32)
    from PIL import Image

    return Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).resize((224, 224))


def _floating(outputs: Any) -> dict[Any, Tensor]:
    if not isinstance(outputs, MutableMapping | tuple | list):
        outputs = (outputs,)
    items = outputs.items() if isinstance(outputs, MutableMapping) else enumerate(outputs)
    return {name: value for name, value in items if isinstance(value, Tensor) and value.is_floating_point()}
