"""A model as a stage of a Spark ML pipeline."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

import pyarrow as pa
import pyspark
from pyspark.ml import Transformer
from pyspark.ml.functions import array_to_vector
from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import HasHandleInvalid, HasInputCols, HasOutputCol
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import DataFrame, functions

from sparkinfer.errors import ModelError, OptionError
from sparkinfer.models.filesystem import node_folder
from sparkinfer.options import check_value
from sparkinfer.runner import saving
from sparkinfer.runner.elements import array_type
from sparkinfer.runner.rows import result_type
from sparkinfer.spark.model_udf import as_udf, job_of
from sparkinfer.spark.scheduling import with_inference
from sparkinfer.spark.udf import ModelUdf
from sparkinfer.tasks.vectors import VectorTask

HandleInvalid = Literal["zeros", "skip", "error", "keep"]

_NO_VECTOR = "has no vector, because its input is null or blank, or failed"
_BLOCK = 16 << 20
_BLOCKS_A_WRITE = 4
"""A task's own data must stay under Spark's limit on a message."""


class InferenceTransformer(
    Transformer, HasInputCols, HasOutputCol, HasHandleInvalid, MLReadable["InferenceTransformer"], MLWritable
):
    """Adds the result of `udf` as `outputCol`.

    Args:
        udf: What one of the model factories returned.
        inputCol: The column to read; or `inputCols`, for a UDF of several.
        asVector: Gives Spark ML vectors in place of `array<float>`.
        handleInvalid: With `asVector`, what becomes of a row that has no vector. Estimators cannot read a null, so
            it gets "zeros", as from Spark's Word2Vec. "skip" leaves the row out, "error" fails the job, and "keep"
            gives it a null.
    """

    asVector: "Param[bool]" = Param(
        Params._dummy(), "asVector", "whether the output column holds Spark ML vectors", TypeConverters.toBoolean
    )

    def __init__(
        self,
        udf: ModelUdf,
        inputCol: str | None = None,
        outputCol: str = "result",
        *,
        inputCols: Sequence[str] | None = None,
        asVector: bool = False,
        handleInvalid: HandleInvalid = "zeros",
    ) -> None:
        super().__init__()
        saving.check_savable(job_of(udf))
        check_value("asVector", asVector, bool)
        if inputCol and inputCols:
            raise OptionError("Pass inputCol or inputCols, not both.")
        self.udf = udf
        self._set(inputCols=list(inputCols or [inputCol or "text"]), outputCol=outputCol)
        self._set(asVector=asVector, handleInvalid=handleInvalid)
        self._check_params()

    def getAsVector(self) -> bool:
        return self.getOrDefault(self.asVector)

    def _check_params(self) -> None:
        check_value("handleInvalid", self.getHandleInvalid(), HandleInvalid)
        if self.getAsVector():
            _require_vectors(self.udf)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        self._check_params()  # A parameter map may have changed them.
        if self.getAsVector():
            return self._with_vectors(dataset)
        return with_inference(dataset, self.getOutputCol(), self.udf(*self.getInputCols()))

    def _with_vectors(self, dataset: DataFrame) -> DataFrame:
        name, job, handling = self.getOutputCol(), job_of(self.udf), self.getHandleInvalid()
        task = job.task()
        size = task.vector_size if isinstance(task, VectorTask) else None
        outcome = {"zeros": "gave zeros to", "skip": "left out"}.get(handling)
        warning = f"InferenceTransformer {outcome} each row that {_NO_VECTOR}. Pass handleInvalid='keep' to see them."
        udf = as_udf(job, self.udf.channel, warning if outcome else None)
        result = with_inference(dataset, name, udf(*self.getInputCols()))
        array = functions.col(f"`{name.replace('`', '``')}`")
        if handling == "skip":
            result = result.where(array.isNotNull())
        elif handling == "zeros" and size:
            array = functions.coalesce(array, functions.array_repeat(functions.lit(0).cast("float"), size))
        elif handling != "keep":
            refusal = functions.raise_error(f"A row {_NO_VECTOR}. Pass handleInvalid='skip' to leave such rows out.")
            array = functions.coalesce(array, refusal)
        vector = functions.when(array.isNotNull(), array_to_vector(array))
        # Without the size, an estimator runs the model on a batch to find it, and a stream cannot be assembled.
        return result.withColumn(name, vector.alias(name, metadata={"ml_attr": {"num_attrs": size}} if size else {}))

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader["InferenceTransformer"]:
        return _Reader()


def _require_vectors(udf: ModelUdf) -> None:
    job = job_of(udf)
    kind = array_type(result_type(job.task(), job.options.on_error), job.array_depth)
    if not job.array_depth and pa.types.is_list(kind) and pa.types.is_floating(kind.value_type):
        return
    fix = "Pass embedding_udf, or leave asVector out."
    if job.array_depth:
        fix = "Explode the array, and pass the UDF without each."
    elif job.options.on_error == "report":
        fix = "Pass embedding_udf with on_error='raise' or 'null'."
    raise OptionError(
        f"asVector=True needs one vector a row, and this UDF gives {udf.returnType.simpleString()}. {fix}"
    )


class _Writer(MLWriter):
    def __init__(self, stage: InferenceTransformer) -> None:
        super().__init__()
        self._stage = stage

    def saveImpl(self, path: str) -> None:
        """The files go through Spark's own writer, which reaches every filesystem that a pipeline can be saved to."""
        with tempfile.TemporaryDirectory(dir=node_folder()) as folder:
            saving.save(job_of(self._stage.udf), Path(folder), always_weights=False)
            blocks = _blocks(Path(folder))
            while some := list(islice(blocks, _BLOCKS_A_WRITE)):
                frame = self.sparkSession.createDataFrame(some, "name string, offset long, content binary")
                frame.coalesce(1).write.mode("append").parquet(f"{path}/files")
        DefaultParamsWriter.saveMetadata(self._stage, path, _spark(self))


class _Reader(MLReader[InferenceTransformer]):
    def load(self, path: str) -> InferenceTransformer:
        metadata = DefaultParamsReader.loadMetadata(path, _spark(self))
        with tempfile.TemporaryDirectory(dir=node_folder()) as folder:
            # A part at a time: Spark would read them all into one batch.
            for part in self.sparkSession.read.parquet(f"{path}/files").inputFiles():
                for name, offset, content in self.sparkSession.read.parquet(unquote(part)).collect():
                    file = Path(folder, name)
                    if not file.resolve().is_relative_to(Path(folder).resolve()):
                        raise ModelError(f"{path} holds a file named {name!r}, outside its folder. Save it again.")
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.touch()
                    with file.open("r+b") as opened:
                        opened.seek(offset)
                        opened.write(content)
            stage = InferenceTransformer(as_udf(saving.load(Path(folder))))
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)  # type: ignore[type-var, unused-ignore]
        return stage


def _blocks(folder: Path) -> Iterator[tuple[str, int, bytearray]]:
    for file in sorted(file for file in folder.rglob("*") if file.is_file()):
        with file.open("rb") as opened:
            for offset in range(0, file.stat().st_size or 1, _BLOCK):
                yield file.relative_to(folder).as_posix(), offset, bytearray(opened.read(_BLOCK))


def _spark(io: Any) -> Any:
    return io.sc if pyspark.__version__.startswith("3.") else io.sparkSession
