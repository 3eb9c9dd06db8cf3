"""The optimization profiles of an engine for which the user gave none."""

from pathlib import Path

from sparkinfer.backends.compiled_images import GPU_BATCH_IMAGES
from sparkinfer.backends.tensorrt.profiles import Profile, ShapeRange
from sparkinfer.backends.tensorrt.text_profiles import text_profiles, varying_inputs
from sparkinfer.models.spec import ModelSpec


def default_profiles(onnx_file: Path, window: int, spec: ModelSpec | None) -> list[Profile]:
    """For images, any number up to a full batch, at the graph's size or else the model's."""
    inputs = varying_inputs(onnx_file)
    if [len(shape) for shape in inputs.values()] != [4]:
        return text_profiles(onnx_file, window)
    [(name, (rows, *declared))] = inputs.items()
    usual = [3, *spec.image_steps.size] if spec and spec.image_steps else [0] * 3
    image = [fixed or size for fixed, size in zip(declared, usual, strict=True)]
    if not all(image):
        return text_profiles(onnx_file, window)  # It asks for the shapes.
    full = rows or GPU_BATCH_IMAGES, *image
    return [{name: ShapeRange((rows or 1, *image), full, full)}]
