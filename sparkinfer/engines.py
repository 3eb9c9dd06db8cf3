"""ONNX files and TensorRT engines, made ahead of time."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from sparkinfer.backends.base import Placement
from sparkinfer.backends.choice import graph_precision
from sparkinfer.backends.onnx.backend import MODEL_FILE
from sparkinfer.backends.onnx.prepare import ENGINE_FILE, is_onnx
from sparkinfer.backends.tensorrt import backend as tensorrt
from sparkinfer.backends.tensorrt.cuda import Gpu
from sparkinfer.backends.tensorrt.tensors import ShapeRange
from sparkinfer.errors import DeviceError, EngineError, OptionError
from sparkinfer.logs import log
from sparkinfer.models.filesystem import as_path, node_folder
from sparkinfer.models.manifest import MANIFEST
from sparkinfer.models.source import ModelName
from sparkinfer.options import CommonOptions, check_keywords
from sparkinfer.runner.job import plan_own_task


def build_engine(
    model: ModelName,
    path: str | os.PathLike[str],
    *,
    shapes: Mapping[str, Sequence[Sequence[int]]] | None = None,
    **options: Unpack[CommonOptions],
) -> Path:
    """Builds a TensorRT engine for this machine's model of GPU and version of TensorRT.

    Args:
        model: A model, as the factories take it, or an ONNX file.
        path: Where to write the engine.
        shapes: For each input, its smallest, usual and largest shape. The default suits batches of text.
        options: `precision`, `max_length` and `device` shape the engine. The others find the model.
    """
    check_keywords(options, CommonOptions)
    gpu = options["device"] if isinstance(options.get("device"), int) else 0
    assert isinstance(gpu, int)
    setup = None
    if isinstance(model, str | os.PathLike) and is_onnx(model):
        if options.get("precision", "auto") != "auto":
            raise OptionError("An engine has the precision of its ONNX file. Leave precision out.")
        source, window = as_path(model), options.get("max_length") or 512
        if not source.is_file():
            raise EngineError(f"There is no ONNX file at {source}. Check the path.")
    else:
        job = plan_own_task(model, {**options, "backend": "tensorrt"})
        setup = job.setup(job.task(), Placement(gpu))
        setup = replace(setup, precision=graph_precision("tensorrt", setup.precision))
        source, window = setup.files["onnx"] / MODEL_FILE, setup.window
    profiles = [{name: ShapeRange(*map(tuple, s)) for name, s in shapes.items()}] if shapes else None
    with tempfile.TemporaryDirectory(dir=node_folder()) as folder:
        built = Path(folder, ENGINE_FILE)
        built.write_bytes(tensorrt.build_for(gpu, source, profiles or tensorrt.text_profiles(source, window)))
        if setup and _has_gpu(gpu):
            backend = tensorrt.TensorRTBackend(setup, built)
            backend.check()
            backend.close()
        as_path(path).parent.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copyfile(built, as_path(path)))


def export_onnx(model: ModelName, path: str | os.PathLike[str], **options: Unpack[CommonOptions]) -> Path:
    """Writes a model, with its head or its pooling, as an ONNX file that has been checked against it."""
    precision = graph_precision("onnx", options.get("precision", "auto"))
    job = plan_own_task(model, {**options, "backend": "tensorrt", "precision": precision})
    folder, target = job.files["onnx"].local(), as_path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    for file in folder.iterdir():
        if file.name != MANIFEST:  # A model above 2 GB keeps its weights in files beside the graph.
            shutil.copyfile(file, target if file.name == MODEL_FILE else target.parent / file.name)
    return target


def _has_gpu(index: int) -> bool:
    try:
        Gpu(index)
    except DeviceError:
        log.info("There is no GPU here to check the engine on. It will be checked when it is loaded.")
        return False
    return True
