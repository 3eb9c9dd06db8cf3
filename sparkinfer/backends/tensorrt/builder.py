"""Builds a serialized engine from an ONNX file."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sparkinfer import deletion
from sparkinfer.backends.tensorrt import library
from sparkinfer.backends.tensorrt.cuda import Gpu
from sparkinfer.backends.tensorrt.profiles import Profile, ShapeRange
from sparkinfer.errors import DeviceError, EngineError, OptionError
from sparkinfer.tensors import Shape

_log = logging.getLogger(__name__)


def build(onnx_file: Path, profiles: Sequence[Profile], *, timing_cache: Path | None = None, gpu: int = 0) -> bytes:
    """Build an engine for the model of GPU `gpu`, in the precisions that the ONNX file states.

    Each profile gives a range for every input of varying shape; a model of fixed shapes needs none.
    `timing_cache` is a file of kernel timings that shortens later builds. TensorRT-RTX has no use for
    one, and can build without a GPU.
    """
    trt = library.load()
    has_gpu = _select(trt, gpu)
    if not onnx_file.is_file():
        raise EngineError(f"There is no ONNX file at {onnx_file}. Check the path.")
    builder = trt.call("TensorRT cannot start. Check the GPU's driver.", trt.api.Builder, trt.logger)
    network = builder.create_network(1 << int(trt.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    # The parser owns the weights, so it must live until the build ends.
    parser = trt.api.OnnxParser(network, trt.logger)
    # Given a path rather than bytes, the parser finds weights that are stored beside the file.
    # An empty file parses, as a model with nothing in it.
    if not parser.parse_from_file(str(onnx_file)) or not network.num_outputs:
        reasons = " | ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise EngineError(
            f"TensorRT cannot read {onnx_file}. Check that it is a whole ONNX model, with its data files "
            f"beside it, and that TensorRT supports its operators. TensorRT said: {reasons or 'nothing'}"
        )

    config = builder.create_builder_config()
    # On by default, TF32 rounds the operands of float32 products to 10 bits.
    config.clear_flag(trt.api.BuilderFlag.TF32)
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    _add_profiles(builder, config, {tensor.name: tuple(tensor.shape) for tensor in inputs}, profiles)
    if trt.is_rtx:
        _configure_rtx(trt.api, config, has_gpu)
        timing_cache = None
    timings = _read_timings(config, timing_cache) if timing_cache else None

    failure = f"TensorRT cannot build an engine from {onnx_file}. Check the profiles against the model."
    engine = bytes(trt.call(failure, builder.build_serialized_network, network, config))
    if timing_cache and timings is not None:
        _write_timings(bytes(timings.serialize()), timing_cache)
    return engine


def _select(trt: library.Library, gpu: int) -> bool:
    try:
        Gpu(gpu)
    except DeviceError:
        if not trt.is_rtx:
            raise
        return False
    return True


def _configure_rtx(api: Any, config: Any, has_gpu: bool) -> None:
    # Without this the engine allocates as it runs, which a CUDA graph cannot record.
    config.set_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if has_gpu:
        # The default targets are a list of RTX GPUs, which may not include this one.
        config.num_compute_capabilities = 1
        config.set_compute_capability(api.ComputeCapability.CURRENT, 0)


def _add_profiles(builder: Any, config: Any, inputs: Mapping[str, Shape], profiles: Sequence[Profile]) -> None:
    varying = {name: shape for name, shape in inputs.items() if -1 in shape}
    for profile in profiles or [{}]:
        if unknown := [name for name in profile if name not in inputs]:
            raise EngineError(f"A profile names {unknown}, but the model's inputs are {list(inputs)}.")
        if missing := {name: shape for name, shape in varying.items() if name not in profile}:
            raise EngineError(f"The inputs {missing} vary in shape. Give each a range in every profile.")
        ranges = {name: _checked(name, inputs[name], limits) for name, limits in profile.items()}
        if varying:
            native = builder.create_optimization_profile()
            for name in varying:
                native.set_shape(name, *ranges[name])
            if config.add_optimization_profile(native) < 0:
                raise EngineError(f"TensorRT refuses the profile {ranges}. Check it against the model.")


def _checked(name: str, shape: Shape, limits: ShapeRange) -> ShapeRange:
    # TensorRT takes a range in the wrong order without a word, and fails later with no cause.
    limits = ShapeRange(*(tuple(int(size) for size in bound) for bound in limits))
    if any(len(bound) != len(shape) for bound in limits) or not all(
        0 <= low <= best <= high and (declared == -1 or low == high == declared)
        for declared, low, best, high in zip(shape, *limits, strict=True)
    ):
        raise EngineError(
            f"{limits} does not suit the input {name!r} of shape {shape}. Each axis needs "
            "0 <= min <= opt <= max, and all three must equal the input's size where that is not -1."
        )
    return limits


def _read_timings(config: Any, path: Path) -> Any:
    saved = b""
    with suppress(OSError):
        saved = path.read_bytes()
    # A cache that is damaged, or from another GPU or version, gives way to an empty one.
    for content in (saved, b""):
        timings = config.create_timing_cache(content)
        if timings is not None and config.set_timing_cache(timings, False):
            return timings
    return None


def _write_timings(content: bytes, path: Path) -> None:
    """The file is ours by its name, which is a key in the node's private folder."""
    try:
        with deletion.replacing(path.parent, [path.name] if path.is_file() else []) as new:
            (new / path.name).write_bytes(content)
    except (OSError, OptionError) as error:
        _log.warning("The timing cache cannot be saved, so the next build will be no faster: %s", error)
