"""The optimization profiles of an engine that takes batches of token ids."""

from collections.abc import Sequence
from pathlib import Path

from sparkinfer.backends.tensorrt.profiles import Profile, ShapeRange
from sparkinfer.errors import EngineError

BATCH_TOKENS = 32768
_SHORTEST_BAND = 32


def length_bands(window: int) -> list[ShapeRange]:
    """A range of (rows, length) for a few short rows, and one for each doubling of the length.

    An engine reserves memory for a profile's most rows at its greatest length. So one profile for all lengths
    would either need too much memory, or take only a few rows at a time. With bands, a full batch is two runs.
    """
    bands = [ShapeRange((1, 1), (1, min(32, window)), (8, min(128, window)))]
    shortest, longest = 1, _SHORTEST_BAND
    while shortest <= window:
        bands.append(_band(shortest, min(longest, window)))
        shortest, longest = longest + 1, longest * 2
    return bands


def text_profiles(onnx_file: Path, window: int) -> list[Profile]:
    inputs = varying_inputs(onnx_file)
    if any(len(shape) != 2 for shape in inputs.values()):
        raise EngineError(f"The inputs {inputs} are not batches of token ids. Give build_engine their shapes.")
    bands = length_bands(window)
    if fixed_length := next((length for _, length in inputs.values() if length), None):
        bands = [bands[0], _band(fixed_length, fixed_length)]
    return [{name: _keep_fixed_axes(band, shape) for name, shape in inputs.items()} for band in bands]


def _band(shortest: int, longest: int) -> ShapeRange:
    rows = max(BATCH_TOKENS // longest, 1)
    return ShapeRange((1, shortest), (rows, (shortest + longest) // 2), (rows, longest))


def varying_inputs(onnx_file: Path) -> dict[str, list[int | None]]:
    """The shapes of the inputs that have an axis of varying size, which is None."""
    import onnx

    graph = onnx.load(onnx_file, load_external_data=False).graph
    weights = {tensor.name for tensor in graph.initializer}
    shapes = {
        tensor.name: [axis.dim_value if axis.dim_value > 0 else None for axis in tensor.type.tensor_type.shape.dim]
        for tensor in graph.input
        if tensor.name not in weights
    }
    return {name: shape for name, shape in shapes.items() if None in shape}


def _keep_fixed_axes(band: ShapeRange, declared: Sequence[int | None]) -> ShapeRange:
    bounds = (tuple(fixed or size for fixed, size in zip(declared, bound, strict=True)) for bound in band)
    return ShapeRange(*bounds)
