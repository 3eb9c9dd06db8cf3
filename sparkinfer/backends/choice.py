"""Which backend runs a model: the driver's choice, and the worker's last word."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from sparkinfer.backends import probe
from sparkinfer.backends.base import Backend, NoBackend, Setup
from sparkinfer.backends.ctranslate2 import settings as ctranslate2_settings
from sparkinfer.backends.graph import USER_FILE
from sparkinfer.backends.onnx import prepare as graphs
from sparkinfer.backends.packed import families
from sparkinfer.errors import DeviceError, OptionError
from sparkinfer.logs import warn_once
from sparkinfer.models.cache import Cache, Entry, key_of
from sparkinfer.models.card import WEIGHTS_FILE
from sparkinfer.options import Options, Precision

_LARGEST_CONVERTED = 4 << 30


class Choice(NamedTuple):
    backend: str
    files: dict[str, Entry]
    """What the backend needs besides the prepared model."""
    reason: str | None = None
    """Why no tuned backend was taken."""


def choose(setup: Setup, key: str, options: Options, cache: Cache) -> Choice:
    """Takes a tuned backend only if it honours the model's whole configuration, and converts for it."""
    head = setup.model.card.head
    generates = head == "text"
    if head in ("tokenizer", "pipeline"):
        if options.engine or options.backend not in ("auto", "torch", "transformers"):
            raise OptionError(f"Only a {head} runs here, so there is no backend to choose. Leave it out.")
        return Choice(head, {})
    if options.engine or options.backend in ("onnx", "tensorrt"):
        return _graph(setup, key, options, cache)
    if options.backend == "transformers" or (options.backend == "torch" and generates):
        return Choice("transformers", {})
    if generates:
        choice = _ctranslate2(setup, key, cache)
    elif options.backend == "ctranslate2":
        choice = Choice("transformers", {}, "it is used only for models that generate text")
    else:
        reason = families.obstacle(setup.model.card)
        choice = Choice("transformers" if reason else "packed", {}, reason)
    if options.backend == "ctranslate2" and choice.reason:
        raise OptionError(f"CTranslate2 cannot run this model as asked: {choice.reason}. Pass backend='auto'.")
    return choice


def load(name: str, setup: Setup, required: bool) -> Backend:
    """`required` tells that the user named this backend, so that no other may stand in."""
    if name == "tokenizer":
        return NoBackend()
    if name == "pipeline":
        from sparkinfer.backends.pipeline import PipelineBackend

        return PipelineBackend(setup)
    if name == "packed":
        from sparkinfer.backends.packed.backend import PackedEncoder

        return PackedEncoder(setup)
    if name == "onnx":
        from sparkinfer.backends.onnx.backend import OnnxBackend

        return OnnxBackend(replace(setup, precision=graph_precision(name, setup.precision)))
    if name == "tensorrt":
        from sparkinfer.backends.tensorrt import backend

        return backend.load(replace(setup, precision=graph_precision(name, setup.precision)))
    if name == "ctranslate2":
        from sparkinfer.backends.ctranslate2.backend import CTranslate2

        try:
            return CTranslate2(setup)
        except DeviceError as error:
            if required:
                raise
            warn_once(str(error), f"{error} Running the slower transformers model on {setup.placement.device}.")
    from sparkinfer.backends.transformers import TransformersEncoder, TransformersGenerator

    return TransformersGenerator(setup) if setup.model.card.head == "text" else TransformersEncoder(setup)


def wider(backend: Backend, setup: Setup) -> tuple[str, Setup] | None:
    """The backend, and its setup, in which to redo the rows that overflow `backend` or are too close for it."""
    if backend.precision not in ("float16", "bfloat16", "int8"):
        return None
    if backend.name in ("onnx", "tensorrt"):
        return probe.in_float32(setup)
    return backend.name, replace(setup, precision="float32")


def graph_precision(backend: str, asked: Precision) -> Precision:
    """An export's precision is fixed on the driver, which does not know the workers' hardware."""
    if asked in ("auto", "fast"):
        return "float16" if backend == "tensorrt" else "float32"
    return asked


def _graph(setup: Setup, key: str, options: Options, cache: Cache) -> Choice:
    name: str = options.backend
    if options.engine and name == "auto":
        name = "onnx" if graphs.is_onnx(options.engine) else "tensorrt"
    if name not in ("onnx", "tensorrt") or (name == "onnx" and options.engine and not graphs.is_onnx(options.engine)):
        raise OptionError(f"backend={name!r} cannot run {options.engine}. Leave backend out.")
    if setup.model.card.head == "text":
        raise OptionError(f"The {name} backend runs encoders, and this model generates text. Pass backend='auto'.")
    if name == "tensorrt" and options.device in ("cpu", -1):
        raise OptionError("TensorRT runs only on a GPU. Leave device out, or pass backend='onnx'.")
    if options.engine:
        if options.precision != "auto":
            raise OptionError("An engine has the precision that it was built with. Leave precision out.")
        return Choice(name, {USER_FILE: graphs.brought(options.engine, cache)})
    if name == "onnx" and options.precision == "bfloat16":
        raise OptionError("ONNX Runtime lacks most bfloat16 operators. Pass 'float16' or 'float32'.")
    setup = replace(setup, precision=graph_precision(name, options.precision))
    return Choice(name, {"onnx": graphs.exported(setup, key, cache)})


def _ctranslate2(setup: Setup, key: str, cache: Cache) -> Choice:
    if reason := ctranslate2_settings.obstacle(setup.model.card, setup.settings, setup.precision):
        return Choice("transformers", {}, reason)

    if setup.model.card.is_causal and (setup.model.folder / WEIGHTS_FILE).stat().st_size > _LARGEST_CONVERTED:
        return Choice("transformers", {}, "converting a model of this size would strain the driver's memory")

    def write(folder: Path) -> None:
        from sparkinfer.backends.ctranslate2.convert import convert

        convert(setup.model, folder)

    entry = cache.get(key_of(f"{key}-ctranslate2", version("ctranslate2")), write)
    refusal = entry.path / ctranslate2_settings.REFUSAL_FILE
    if refusal.exists():
        return Choice("transformers", {}, refusal.read_text(encoding="utf-8"))
    return Choice("ctranslate2", {"ctranslate2": entry})
