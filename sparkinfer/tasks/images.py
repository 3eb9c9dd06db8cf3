"""Labels and vectors for image files."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from sparkinfer.errors import ModelError, OptionError, RowError
from sparkinfer.images import BLACK_IMAGE, read_image
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import OWN_POOLING
from sparkinfer.options import Options
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Columns, Encoded, Refusal, Task
from sparkinfer.tasks.classification import Classification, Function
from sparkinfer.tasks.vectors import PoolingMode, VectorTask, unit_length
from sparkinfer.tasks.zero_shot import check_labels
from sparkinfer.tensors import Arrays, Tensors

HYPOTHESIS = "This is a photo of {}."
_COSINE_ERROR = 4
"""A logit here is a cosine times about 100, so a narrow precision moves it this many times as far as a head's."""


class _ImageTask(Task[Array]):
    reads = "binary"
    signatures = (("image",),)
    encodes_ahead = True

    def _refuse_text_options(self, options: Options) -> None:
        if (options.max_length or options.long_text) and not self.also_embeds_text:
            raise OptionError("max_length and long_text are for text, and this reads images. Leave them out.")

    def encode(self, columns: Columns) -> Encoded[Array]:
        """A thread holds one whole picture at a time. Only the model's inputs are kept."""
        processor = self.model.image_processor

        def inputs_of(content: bytes) -> Arrays | str:
            try:
                return processor(read_image(content))
            except RowError as error:
                return str(error)

        with ThreadPoolExecutor(self.threads) as pool:
            rows = list((pool.map if self.threads > 1 else map)(inputs_of, columns[0]))
        batch = Tensors.of_rows([row for row in rows if not isinstance(row, str)])
        encoded = Encoded.one_for_each_row(batch, np.ones(len(batch)))
        if causes := {place: row for place, row in enumerate(rows) if isinstance(row, str)}:
            raise Refusal(causes, rest=encoded)
        return encoded

    def known_good(self, width: int) -> Columns:
        return [[BLACK_IMAGE]]


class ImageClassification(_ImageTask, Classification):
    def __init__(
        self, model: Model, options: Options, top_k: int | None = None, function_to_apply: Function | None = None
    ) -> None:
        if not model.spec.labels:
            raise ModelError("This model has no labels of its own. Pass yours to zero_shot_udf.")
        super().__init__(model, options, top_k, function_to_apply)
        self._refuse_text_options(options)


class ImageZeroShot(_ImageTask, Classification):
    """The labels' vectors are made once, on the driver, so that workers run only the tower for images."""

    name = "zero_shot"

    def __init__(
        self,
        model: Model,
        options: Options,
        labels: Sequence[str] | None = None,
        multi_label: bool = False,
        hypothesis_template: str = HYPOTHESIS,
        top_k: int | None = None,
        label_weights: tuple[Array, float] | None = None,
    ) -> None:
        if model.spec.text_tower is None:
            raise ModelError(
                "Zero-shot labels for images need a model that also reads text, such as CLIP or SigLIP, with its "
                "tokenizer. For this model's own labels, use classification_udf."
            )
        labels = check_labels(labels, multi_label, hypothesis_template)
        # SigLIP is trained to score each label alone. CLIP's scores mean something only beside each other.
        scores_alone = "logit_bias" in model.spec.weight_names
        if multi_label and not scores_alone:
            raise OptionError(
                "This model only ranks labels against each other. Leave multi_label out, or choose a SigLIP model."
            )
        top_k = top_k or (len(labels) if multi_label else None)
        super().__init__(model, options, top_k, "sigmoid" if scores_alone else "softmax")
        self._refuse_text_options(options)
        self.labels = np.array(labels, object)
        if label_weights is None:
            from sparkinfer.models import image_features  # Imports transformers, which workers do without.

            label_weights = image_features.label_weights(model, [hypothesis_template.replace("{}", x) for x in labels])
        self._weights, self._bias = self.settled["label_weights"] = label_weights

    def row_scores(self, encoded: Encoded[Array], outputs: Array) -> Array:
        return self.scores(unit_length(outputs) @ self._weights.T + np.float32(self._bias))

    def margins(self, encoded: Encoded[Array], outputs: Array) -> Array:
        return super().margins(encoded, outputs) / _COSINE_ERROR


class ImageEmbedding(_ImageTask, VectorTask[Array]):
    name = "embedding"

    def __init__(
        self,
        model: Model,
        options: Options,
        prompt: str | None = None,
        normalize: bool | None = None,
        dimensions: int | None = None,
        pooling: PoolingMode | None = None,
    ) -> None:
        self.also_embeds_text = model.spec.text_tower is not None
        super().__init__(model, options, normalize, dimensions, pooling)
        self._refuse_text_options(options)
        if prompt is not None and not self.also_embeds_text:
            raise OptionError("prompt is for text, and this model reads images. Leave it out.")
        _check_pooling(self.spec.config, self.spec.weight_names, self.pooling.modes)

    def decode(self, encoded: Encoded[Array], outputs: Array) -> pa.Array:
        return self.finish(outputs)


def _check_pooling(config: dict[str, Any], weight_names: list[str], modes: list[str]) -> None:
    if modes == [OWN_POOLING]:
        return
    if "text_config" in config or any(name.startswith("visual_projection") for name in weight_names):
        raise OptionError("This model's images meet its texts only when pooled as it was trained. Leave pooling out.")
    has_class_token = any(name.endswith(("cls_token", "class_embedding")) for name in weight_names)
    allowed = ["cls"] * has_class_token + ["mean", "max"]
    if not set(modes) <= set(allowed):
        raise OptionError(f"For this model's images, pooling must be {' or '.join(map(repr, allowed))}.")
