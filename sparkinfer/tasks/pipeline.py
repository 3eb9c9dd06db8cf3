"""Any transformers pipeline, on text, images or audio."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from sparkinfer.audio import wav_file
from sparkinfer.errors import OptionError, RowError
from sparkinfer.images import BLACK_IMAGE
from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import Model
from sparkinfer.options import Options, suggest
from sparkinfer.sequences import Array, Items
from sparkinfer.speech import sample_sound
from sparkinfer.tasks.base import Columns, Encoded, Refusal, Task
from sparkinfer.tasks.masks import Excerpt, by_mask, excerpt_around

_LABEL = [("label", pa.string()), ("score", pa.float32())]
_LABELS = pa.list_(pa.struct(_LABEL))
_BOXES = pa.list_(pa.struct([*_LABEL, ("box", pa.struct([(n, pa.int32()) for n in ("xmin", "ymin", "xmax", "ymax")]))]))
_FILLED = [("score", pa.float32()), ("token", pa.int32()), ("token_str", pa.string()), ("sequence", pa.string())]
_SCHEMAS = {
    "fill-mask": pa.list_(pa.struct(_FILLED)),
    "feature-extraction": pa.list_(pa.list_(pa.list_(pa.float32()))),
    "image-classification": _LABELS,
    "zero-shot-image-classification": _LABELS,
    "audio-classification": _LABELS,
    "zero-shot-audio-classification": _LABELS,
    "object-detection": _BOXES,
    "zero-shot-object-detection": _BOXES,
    "automatic-speech-recognition": pa.struct([("text", pa.string())]),
    "image-to-text": pa.list_(pa.struct([("generated_text", pa.string())])),
}
_CHUNKS = pa.list_(pa.struct([("text", pa.string()), ("timestamp", pa.list_(pa.float32()))]))
_SPARE_TOKENS = 4
"""An excerpt's first word may take more tokens once the space before it is gone."""

_Excerpts = list[Excerpt | None]
"""For each input of the pipeline: which part of its row it is, or None if it is all of it."""


def spell_schema(result_type: pa.DataType) -> str:
    """An Arrow type as text, so that a job's arguments stay JSON."""
    return str(pa.schema([("result", result_type)]).serialize().to_pybytes().hex())


class Pipeline(Task[_Excerpts]):
    name = "pipeline"
    output = Output.OBJECTS

    def __init__(
        self,
        model: Model,
        options: Options,
        task: str,
        schema: str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(model, options)
        if options.max_length or options.long_text:
            raise OptionError("A pipeline decides on long text itself. Pass its own settings in parameters=.")
        if schema is None and task not in _SCHEMAS:
            raise OptionError(
                f"There is no built-in schema for {task!r}. Pass schema= with the Spark type of one row's "
                "output, such as 'array<struct<label string, score float>>'."
            )
        self.result_type = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(schema)))[0].type if schema else _SCHEMAS[task]
        self.reads = "string" if self.spec.medium == "text" else "binary"
        self.signatures = ((self.spec.medium,),)
        parameters = dict(parameters or {})
        if task == "automatic-speech-recognition" and parameters.get("return_timestamps") and not schema:
            self.result_type = pa.struct([*self.result_type, ("chunks", _CHUNKS)])
        self.settings = parameters
        self.samples = any(given.get("do_sample") for given in (parameters, parameters.get("generate_kwargs") or {}))

    def refuse_mistakes(self) -> None:
        super().refuse_mistakes()
        if str(self.spec.pipeline).startswith("zero-shot") and "candidate_labels" not in self.settings:
            raise OptionError(f"{self.spec.pipeline} needs labels. Pass parameters={{'candidate_labels': [...]}}.")
        if (known := self.spec.pipeline_parameters) is not None:
            for name in sorted(self.settings.keys() - {*known, "batch_size", "num_workers"}):
                raise OptionError(
                    f"The {self.spec.pipeline} pipeline has no parameter {name!r}. {suggest(name, known)}"
                )

    def known_good(self, width: int) -> Columns:
        if self.spec.medium == "text":
            masked = self.spec.pipeline == "fill-mask"
            return [[f"a {self.spec.tokenizer.mask_token}" if masked else "a"]]
        return [[BLACK_IMAGE if self.spec.medium == "image" else wav_file(sample_sound(16_000))]]

    def encode(self, columns: Columns) -> Encoded[_Excerpts]:
        values, owners, excerpts = [], [], []
        self._refuse_without_mask(columns[0])
        is_long = self._long_rows(columns[0])
        for row, value in enumerate(columns[0]):
            for excerpt in self._excerpts(value) if is_long[row] else [None]:
                values.append(excerpt.text if excerpt else value)
                owners.append(row)
                excerpts.append(excerpt)
        # About four characters make a token. Files are resized by the model, and count alike.
        sizes = np.array([64 if self.reads == "binary" else len(value) // 4 + 1 for value in values])
        return Encoded(Items(values, sizes), np.array(owners), is_long, excerpts)

    def decode(self, encoded: Encoded[_Excerpts], outputs: Array) -> pa.Array:
        values = outputs.tolist()
        if self.spec.pipeline == "fill-mask":
            values = self._filled(encoded, values)
        for value in values:
            _check_fields(value, self.result_type)
        try:
            return pa.array(values, self.result_type)
        except (pa.ArrowException, TypeError, ValueError):
            raise RowError(
                f"The pipeline's output, shaped {_shape(values[0])}, does not fit {self.result_type}. Pass schema=."
            ) from None

    def _refuse_without_mask(self, texts: Sequence[Any]) -> None:
        mask = self.spec.tokenizer.mask_token
        if self.spec.pipeline == "fill-mask" and (rows := [row for row, text in enumerate(texts) if mask not in text]):
            raise Refusal(dict.fromkeys(rows, f"The text has no {mask} to fill."))

    def _long_rows(self, texts: Sequence[Any]) -> Array:
        """Those that the pipeline would hand to the model whole, although they do not fit it."""
        task, limit = self.spec.pipeline, self.spec.max_positions
        tokenizing = self.settings.get("tokenizer_kwargs") or self.settings.get("tokenize_kwargs") or self.settings
        if task not in ("fill-mask", "feature-extraction") or tokenizing.get("truncation") or not limit:
            return np.zeros(len(texts), bool)
        is_long: Array = self.model.tokenizer.encode(texts).lengths + self.spec.tokenizer.single.size > limit
        if task == "feature-extraction" and is_long.any():
            cause = f"The text has more than the model's {limit} tokens. Pass parameters={{'truncation': True}}."
            raise Refusal(dict.fromkeys(np.flatnonzero(is_long).tolist(), cause))
        return is_long

    def _excerpts(self, text: str) -> _Excerpts:
        """One around each mask."""
        room = self.room(self.spec.tokenizer.single)

        def fits(part: str) -> bool:
            return len(self.model.tokenizer.encode([part]).ids) <= room - _SPARE_TOKENS

        masks = re.finditer(re.escape(str(self.spec.tokenizer.mask_token)), text)
        return [excerpt_around(mask, fits, room) for mask in masks]

    def _filled(self, encoded: Encoded[_Excerpts], outputs: list[Any]) -> list[Any]:
        """Each row's candidates, mask after mask: in one list or, if the schema has room, in a list for each."""
        rows: list[list[Any]] = [[] for _ in encoded.cut]
        for row, excerpt, output in zip(encoded.owners, encoded.state, outputs, strict=True):
            if excerpt is None:
                rows[row] = by_mask(output)
            else:
                rows[row].append(excerpt.candidates(output))
        if pa.types.is_list(self.result_type) and pa.types.is_list(self.result_type.value_type):
            return rows
        return [list(chain.from_iterable(row)) for row in rows]


def _check_fields(value: Any, kind: pa.DataType) -> None:
    """Arrow would turn a misspelt field into a column of nulls."""
    if isinstance(value, list) and value and pa.types.is_list(kind):
        _check_fields(value[0], kind.value_type)
    elif isinstance(value, dict) and pa.types.is_struct(kind):
        for field in kind:
            if field.name not in value:
                raise OptionError(f"schema names {field.name!r}, but the pipeline gives {_shape(value)}.")
            _check_fields(value[field.name], field.type)


def _shape(value: Any) -> str:
    if isinstance(value, dict):
        return f"struct<{', '.join(f'{name} {_shape(item)}' for name, item in value.items())}>"
    return f"array<{_shape(value[0]) if value else ''}>" if isinstance(value, list) else type(value).__name__
