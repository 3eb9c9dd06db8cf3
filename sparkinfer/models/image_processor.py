"""From a picture to a model's inputs. The usual steps run without transformers, and several times as fast."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkinfer.images import for_transformers
from sparkinfer.models.spec import ImageSteps
from sparkinfer.sequences import Array
from sparkinfer.tensors import Arrays

if TYPE_CHECKING:
    from PIL.Image import Image

PIXELS = "pixel_values"
TORCH_FILTERS = {2: "bilinear", 3: "bicubic"}
"""By Pillow's numbers for them."""
_MOST_RESIZED_PIXELS = 10_000_000


class ImageProcessor(ABC):
    @abstractmethod
    def __call__(self, image: "Image") -> Arrays:
        """The inputs for one RGB image, without a batch axis."""


class StepsProcessor(ImageProcessor):
    def __init__(self, steps: ImageSteps) -> None:
        self._steps = steps
        levels = (np.arange(256) * steps.scale).astype(np.float32)
        self._tables = (levels - np.array(steps.mean, np.float32)[:, None]) / np.array(steps.std, np.float32)[:, None]
        """For each channel, the input for each of its levels."""

    def __call__(self, image: "Image") -> Arrays:
        levels = self._resized(image)
        pixels = np.empty((3, *self._steps.size), np.float32)
        for channel, table in enumerate(self._tables):
            table.take(levels[..., channel], out=pixels[channel], mode="clip")
        return {PIXELS: pixels}

    def _resized(self, image: "Image") -> Array:
        steps = self._steps
        height, width = steps.resized or _with_shortest_edge(image, steps.shortest_edge)
        top, left = (height - steps.size[0]) // 2, (width - steps.size[1]) // 2
        bottom, right = top + steps.size[0], left + steps.size[1]
        if height * width > _MOST_RESIZED_PIXELS:  # A sliver, of which only the part that is kept is scaled.
            across, down = image.width / width, image.height / height
            box = left * across, top * down, min(right * across, image.width), min(bottom * down, image.height)
            return np.asarray(image.resize((right - left, bottom - top), steps.resample, box))
        if steps.resizes_with == "torch":
            return _resized_by_torch(image, height, width, steps.resample)[top:bottom, left:right]
        return np.asarray(image.resize((width, height), steps.resample))[top:bottom, left:right]


class TransformersProcessor(ImageProcessor):
    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def __call__(self, image: "Image") -> Arrays:
        inputs = self._processor(images=[for_transformers(image)], return_tensors="pt")
        return {name: values[0].numpy() for name, values in inputs.items() if hasattr(values, "numpy")}


def load_image_processor(folder: Path, steps: ImageSteps | None, trust_remote_code: bool) -> ImageProcessor:
    if steps:
        return StepsProcessor(steps)
    from sparkinfer.models.loading import load_preprocessor

    return TransformersProcessor(load_preprocessor(folder, "image", trust_remote_code))


def sample_images() -> list["Image"]:
    """Made-up pictures of several shapes, with detail at every scale as photographs have it."""
    from PIL import Image

    random, images = np.random.default_rng(0), []
    for size in [(320, 240), (150, 277), (301, 200)]:
        layers = []
        for cells in (3, 9, 27, 81):
            colours = random.integers(0, 192, (cells, cells, 1)) + random.integers(0, 64, (cells, cells, 3))
            layers.append(np.asarray(Image.fromarray(colours.astype(np.uint8)).resize(size)))
        images.append(Image.fromarray(np.average(layers, axis=0, weights=[8, 4, 2, 1]).astype(np.uint8)))
    return images


def _with_shortest_edge(image: "Image", edge: int) -> tuple[int, int]:
    long_edge = int(edge * max(image.size) / min(image.size))
    return (long_edge, edge) if image.width <= image.height else (edge, long_edge)


def _resized_by_torch(image: "Image", height: int, width: int, resample: int) -> Array:
    import torch

    levels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(levels, (height, width), mode=TORCH_FILTERS[resample], antialias=True)
    return resized[0].permute(1, 2, 0).numpy()
