"""What every task that gives vectors shares: the choice of pooling, the cut and the normalisation."""

from dataclasses import replace
from itertools import dropwhile
from typing import Literal

import numpy as np
import pyarrow as pa
from safetensors import safe_open

from sparkinfer.errors import OptionError
from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import Model, with_pooling
from sparkinfer.models.spec import DENSE_FILE, Pooling
from sparkinfer.options import Options, check_positive, check_value
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import State, Task, list_array

PoolingMode = Literal["cls", "mean", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"]

_WIDTH_SETTINGS = ("word_embed_proj_dim", "hidden_size", "d_model", "dim", "n_embd")
"""The names that configurations have for the size of a token's last hidden state."""


class VectorTask(Task[State]):
    """Each argument that is None is what the model declares. `decode` ends with `finish`."""

    output = Output.VECTOR
    result_type = pa.list_(pa.float32())

    def __init__(
        self,
        model: Model,
        options: Options,
        normalize: bool | None = None,
        dimensions: int | None = None,
        pooling: PoolingMode | None = None,
    ) -> None:
        check_value("normalize", normalize, bool | None)
        check_value("pooling", pooling, PoolingMode | None)
        check_positive(dimensions=dimensions)
        assert model.spec.pooling is not None
        self.pooling = chosen = _choose(model, model.spec.pooling, normalize, pooling)
        if chosen != model.spec.pooling:
            model = with_pooling(model, tuple(chosen.modes), tuple(chosen.steps))
        super().__init__(model, options)
        self._model_normalizes = chosen.steps[-1:] == ["normalize"]
        # A cut that only the model declares is left as sentence-transformers leaves it, to match vectors made there.
        self._normalizes_cut = bool(normalize or (dimensions and self._model_normalizes))
        self._dimensions = dimensions
        self._cut_at = dimensions or chosen.dimensions
        width = _model_width(model, chosen)
        self.vector_size = width and min(width, self._cut_at or width)
        """None where only running the model tells."""
        if width:
            self._check_dimensions(width)

    def finish(self, vectors: Array, averaged: bool = False) -> pa.Array:
        """The model's vectors as results. `averaged` tells that some are the mean of several."""
        self._check_dimensions(vectors.shape[1])
        if averaged and self._model_normalizes:
            vectors = unit_length(vectors)
        vectors = vectors[:, : self._cut_at]
        if self._normalizes_cut:
            vectors = unit_length(vectors)
        return list_array(pa.array(vectors.ravel()), np.full(len(vectors), vectors.shape[1]))

    def _check_dimensions(self, width: int) -> None:
        if self._dimensions and self._dimensions > width:
            raise OptionError(
                f"dimensions={self._dimensions} is more than this model's {width}. Pass at most {width}, "
                "or leave it out."
            )


def _choose(model: Model, declared: Pooling, normalize: bool | None, mode: str | None) -> Pooling:
    modes, steps = [mode] if mode else declared.modes, declared.steps
    if modes != declared.modes and model.spec.output is Output.STATIC_VECTOR:
        raise OptionError("A static model's vector is the mean of its tokens'. Leave pooling out.")
    if len(modes) != len(declared.modes) and set(steps) - {"normalize"}:
        raise OptionError(
            f"This model's dense layer reads {' and '.join(declared.modes)} pooling side by side. Leave pooling out."
        )
    if normalize is False:
        steps = list(dropwhile(lambda step: step == "normalize", reversed(steps)))[::-1]
    return replace(declared, modes=modes, steps=steps)


def _model_width(model: Model, pooling: Pooling) -> int | None:
    if dense := [index for index, step in enumerate(pooling.steps) if step != "normalize"]:
        with safe_open(model.folder / DENSE_FILE, "np") as file:
            return int(file.get_slice(f"{dense[-1]}.weight").get_shape()[0])
    if pooling.size:
        return pooling.size
    hidden = next(filter(None, map(model.spec.config.get, _WIDTH_SETTINGS)), None)
    return hidden * len(pooling.modes) if isinstance(hidden, int) and pooling.modes else None


def unit_length(vectors: Array) -> Array:
    scaled: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return scaled
