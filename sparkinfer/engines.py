"""ONNX files and TensorRT engines, made ahead of time."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Unpack

from sparkinfer import deletion
from sparkinfer.backends.base import Placement
from sparkinfer.backends.compiled import OUTPUT
from sparkinfer.backends.onnx.backend import Onnx
from sparkinfer.backends.onnx.encoder import MODEL_FILE
from sparkinfer.backends.onnx.prepare import ENGINE_FILE, is_onnx
from sparkinfer.backends.tensorrt import encoder as tensorrt
from sparkinfer.backends.tensorrt.backend import TensorRT
from sparkinfer.backends.tensorrt.cuda import Gpu
from sparkinfer.backends.tensorrt.default_profiles import default_profiles
from sparkinfer.backends.tensorrt.profiles import Profile, ShapeRange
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
        path: Where to write the engine. An engine that is there is replaced, and any other file is refused.
        shapes: For each input, its smallest, usual and largest shape. The default suits batches of text, or of images.
        options: `precision`, `max_length` and `device` shape the engine. The others find the model.
    """
    check_keywords(options, CommonOptions)
    device = options.get("device")
    gpu = device if isinstance(device, int) else 0
    setup = None
    if isinstance(model, str | os.PathLike) and is_onnx(model):
        if options.get("precision", "auto") != "auto":
            raise OptionError("An engine has the precision of its ONNX file. Leave precision out.")
        source, window = as_path(model), options.get("max_length") or 512
        if not source.is_file():
            raise EngineError(f"There is no ONNX file at {source}. Check the path.")
    else:
        job = plan_own_task(model, {**options, "backend": "tensorrt"})
        setup = TensorRT.with_precision(job.setup(job.task(), Placement(gpu)))
        source, window = setup.files["onnx"] / MODEL_FILE, job.task().window
    profiles: list[Profile] | None
    profiles = [{name: ShapeRange(*map(tuple, bounds)) for name, bounds in shapes.items()}] if shapes else None
    profiles = profiles or default_profiles(source, window, setup.model.spec if setup else None)
    with tempfile.TemporaryDirectory(dir=node_folder()) as folder:
        built = Path(folder, ENGINE_FILE)
        built.write_bytes(tensorrt.build_for(gpu, source, profiles))
        if setup and _has_gpu(gpu):
            tensorrt.check_engine(setup, built)
        install(built, as_path(path))
    return as_path(path)


def export_onnx(model: ModelName, path: str | os.PathLike[str], **options: Unpack[CommonOptions]) -> Path:
    """Writes a model, with its head or its pooling, as an ONNX file that has been checked against it.

    An earlier export at `path` is replaced, and any other file is refused.
    """
    if options.get("precision", "auto") in ("auto", "fast"):
        options["precision"] = Onnx.default_precision
    job = plan_own_task(model, {**options, "backend": "tensorrt"})  # Which, unlike ONNX Runtime, takes bfloat16.
    install(job.files["onnx"].local() / MODEL_FILE, as_path(path))
    return as_path(path)


def install(made: Path, target: Path, replace_target: bool = False) -> list[Path]:
    """Copies an export or an engine to `target`, in place of an earlier one, and gives the files written.

    The other files of `made`'s folder go beside it: a model above 2 GB keeps its weights there. With
    `replace_target`, the user has said that the file `target` may go, whatever it holds.
    """
    target = target.resolve()
    names = {file: target.name if file == made else file.name for file in made.parent.iterdir()}
    names.pop(made.with_name(MANIFEST), None)
    replaced = []
    if target.is_file():
        replaced = _earlier_files(target, made) or ([target.name] if replace_target else [])
    with deletion.replacing(target.parent, replaced) as new:
        for file, name in names.items():
            shutil.copyfile(file, new / name)
    return [target.with_name(name) for name in names.values()]


def _earlier_files(file: Path, made: Path) -> list[str]:
    """The file and its files of weights, if it is plainly an earlier one of the kind that has been made."""
    if not is_onnx(made):  # An engine has no room for a mark of ours, but starts with TensorRT's.
        with file.open("rb") as earlier, made.open("rb") as new:
            return [file.name] if earlier.read(4) == new.read(4) else []
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load(file, "protobuf", load_external_data=False).graph
    except DecodeError:
        return []
    axes = {tuple(axis.dim_param for axis in tensor.type.tensor_type.shape.dim) for tensor in graph.input}
    if axes != {("batch", "length")} or [tensor.name for tensor in graph.output] != [OUTPUT]:
        return []
    weights = {item.value for tensor in graph.initializer for item in tensor.external_data if item.key == "location"}
    return [file.name, *(path.name for path in file.parent.iterdir() if path.name in weights)]


def _has_gpu(index: int) -> bool:
    try:
        Gpu(index)
    except DeviceError:
        log.info("There is no GPU here to check the engine on. It will be checked when it is loaded.")
        return False
    return True
