"""Writes an encoder, with its head or its pooling, as one ONNX graph of any batch size and length."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import torch

from sparkinfer.backends.base import Setup
from sparkinfer.backends.compiled import OUTPUT
from sparkinfer.backends.onnx.encoder import MODEL_FILE, load
from sparkinfer.backends.onnx.tracing import example_length, loading_options, traceable
from sparkinfer.backends.pooling import skipped_tokens
from sparkinfer.backends.probe import probe_batch, probe_media
from sparkinfer.backends.transformers.encoder import PaddedNetwork
from sparkinfer.backends.transformers.media import MediaNetwork
from sparkinfer.errors import EngineError
from sparkinfer.models.image_processor import PIXELS
from sparkinfer.models.loading import quiet
from sparkinfer.tensors import Arrays

_OPSET = 17
"""The first with LayerNormalization, which TensorRT needs to keep half precision accurate."""


def export(setup: Setup, folder: Path) -> None:
    """Checks the graph against the source model, on a batch of another shape than the one traced."""
    # ONNX Runtime has no bfloat16 on a CPU. The same trace is checked at float32, and the engine once built.
    checked = replace(setup, precision="float32") if setup.precision == "bfloat16" else setup
    _trace(checked, folder / MODEL_FILE)
    load(replace(checked, files={"onnx": folder})).check()
    if checked is not setup:
        _trace(setup, folder / MODEL_FILE)
        _mend_bfloat16_casts(folder / MODEL_FILE)


class _PixelNetwork(torch.nn.Module):
    def __init__(self, network: MediaNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.network.forward({PIXELS: pixels})


_Example = tuple[torch.nn.Module, Arrays, dict[str, dict[int, str]]]
"""A network, inputs to trace it with, and the axes of its inputs and output that vary."""


def _image_example(setup: Setup, dtype: torch.dtype) -> _Example:
    network = _PixelNetwork(MediaNetwork(setup.model, dtype, **loading_options(setup.model.spec, dtype))).eval()
    example = probe_media(setup.model).take(np.arange(2)).stacked()
    return network, example, {PIXELS: {0: "batch"}, OUTPUT: {0: "batch"}}


def _text_example(setup: Setup, dtype: torch.dtype) -> _Example:
    spec = setup.model.spec
    assert setup.built_for is not None
    network = PaddedNetwork(setup.model, dtype, **loading_options(spec, dtype)).eval()
    network.network.config.use_cache = False  # A cache has the example's size built in.
    network.skip = skipped_tokens(setup.built_for)
    rows = probe_batch(setup.model, 7, pair=False).take(np.arange(2))
    # With padding in the example, transformers cannot leave the mask out of the trace.
    example = rows.padded(spec.pad_id, example_length(spec))
    axes = {name: {0: "batch", 1: "length"} for name in example}
    axes[OUTPUT] = {0: "batch", 1: "length"} if spec.per_token else {0: "batch"}
    return network, example, axes


def _trace(setup: Setup, file: Path) -> None:
    spec, dtype = setup.model.spec, getattr(torch, setup.precision)
    network, example, axes = (_image_example if spec.medium == "image" else _text_example)(setup, dtype)
    inputs = {name: torch.from_numpy(values) for name, values in example.items()}
    try:
        with quiet(), torch.no_grad(), traceable(spec):
            torch.onnx.export(
                network,
                tuple(inputs.values()),
                str(file),
                input_names=list(inputs),
                output_names=[OUTPUT],
                dynamic_axes=axes,
                opset_version=_OPSET,
                dynamo=False,
            )
    except OSError:
        raise
    except Exception as error:
        raise EngineError(f"Cannot export this model to ONNX. Pass backend='auto'. {error}") from error


def _mend_bfloat16_casts(file: Path) -> None:
    """Where an integer is promoted to bfloat16, torch writes its own number for that type: ONNX's COMPLEX128."""
    model = onnx.load(file, load_external_data=False)
    for node in model.graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", onnx.TensorProto.COMPLEX128):
                attribute.i = onnx.TensorProto.BFLOAT16
    file.write_bytes(model.SerializeToString())
