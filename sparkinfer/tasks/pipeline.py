"""Any transformers pipeline, on text, images or audio."""

import io
import wave
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from sparkinfer.errors import OptionError, RowError
from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import Model
from sparkinfer.options import Options
from sparkinfer.sequences import Array, Items
from sparkinfer.tasks.base import Columns, Encoded, Task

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
_BLACK_IMAGE = b"P6 64 64 255\n" + bytes(64 * 64 * 3)


def spell_schema(result_type: pa.DataType) -> str:
    """An Arrow type as text, so that a job's arguments stay JSON."""
    return str(pa.schema([("result", result_type)]).serialize().to_pybytes().hex())


class Pipeline(Task[None]):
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
        self.settings = parameters
        self.samples = any(given.get("do_sample") for given in (parameters, parameters.get("generate_kwargs") or {}))

    def known_good(self, width: int) -> Columns:
        if self.spec.medium == "text":
            masked = self.spec.pipeline == "fill-mask"
            return [[f"a {self.spec.tokenizer.mask_token}" if masked else "a"]]
        return [[_BLACK_IMAGE if self.spec.medium == "image" else _silence()]]

    def encode(self, columns: Columns) -> Encoded[None]:
        values = list(columns[0])
        # About four characters make a token. Files are resized by the model, and count alike.
        sizes = np.array([64 if self.reads == "binary" else len(value) // 4 + 1 for value in values])
        return Encoded.one_for_each_row(Items(values, sizes), None)

    def decode(self, encoded: Encoded[None], outputs: Array) -> pa.Array:
        values = outputs.tolist()
        for value in values:
            _check_fields(value, self.result_type)
        try:
            return pa.array(values, self.result_type)
        except (pa.ArrowException, TypeError, ValueError):
            raise RowError(
                f"The pipeline's output, shaped {_shape(values[0])}, does not fit {self.result_type}. Pass schema=."
            ) from None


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


def _silence() -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(bytes(32000))
    return file.getvalue()
