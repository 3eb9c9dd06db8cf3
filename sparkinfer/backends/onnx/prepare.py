"""Puts the graph that a backend needs into the cache, on the driver."""

import os
import shutil
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from sparkinfer.backends.base import Setup
from sparkinfer.backends.onnx.encoder import MODEL_FILE
from sparkinfer.errors import EngineError, OptionError
from sparkinfer.models.cache import Cache, Entry, key_of, stamp
from sparkinfer.models.filesystem import as_path

ENGINE_FILE = "model.trt"
_EXPORT_FORMAT = 2
"""Raised when the same model would export differently, so that a cached graph is not used."""


def exported(setup: Setup, model_key: str, cache: Cache) -> Entry:
    def write(folder: Path) -> None:
        _require_onnx()
        from sparkinfer.backends.onnx.export import export

        export(setup, folder)

    assert setup.built_for is not None
    built_in = setup.built_for.settings, setup.precision, *setup.model.variant
    return cache.get(key_of(f"{model_key}-onnx", _EXPORT_FORMAT, *built_in, version("torch")), write)


def user_engine(name: str | os.PathLike[str], cache: Cache) -> Entry:
    """A copy of the user's engine or ONNX file, so that it travels as a model does."""
    file = as_path(name)
    if not file.is_file() or not file.stat().st_size:
        raise EngineError(f"The engine file {file} is missing or empty. Name a file that the driver can read.")
    files = {MODEL_FILE if is_onnx(file) else ENGINE_FILE: file}
    if is_onnx(file):
        files |= {data: file.parent / data for data in _external_data(file)}
    return cache.get(key_of("engine", [stamp(path) for path in files.values()]), partial(_copy, files))


def is_onnx(name: str | os.PathLike[str]) -> bool:
    return Path(name).suffix.lower() == ".onnx"


def _external_data(file: Path) -> set[str]:
    _require_onnx()
    import onnx

    try:
        graph = onnx.load(file, load_external_data=False).graph
    except Exception as error:
        raise EngineError(f"{file} is not a whole ONNX model. Export or copy it again. {error}") from error
    names = {item.value for tensor in graph.initializer for item in tensor.external_data if item.key == "location"}
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts or not (file.parent / name).is_file():
            raise EngineError(f"{file} keeps weights in {name!r}, which must be a file in the same folder.")
    return names


def _copy(files: dict[str, Path], folder: Path) -> None:
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)


def _require_onnx() -> None:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise OptionError("This backend needs onnx and onnxruntime. Install sparkinfer's `onnx` or `tensorrt` extra.")
