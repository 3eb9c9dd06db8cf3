"""A model as a stage of a Spark ML pipeline."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyspark
from pyspark.ml import Transformer
from pyspark.ml.param.shared import HasInputCols, HasOutputCol
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import DataFrame

from sparkinfer.errors import ModelError, OptionError
from sparkinfer.models.filesystem import node_folder
from sparkinfer.runner import saving
from sparkinfer.spark.model_udf import as_udf, job_of
from sparkinfer.spark.scheduling import with_inference
from sparkinfer.spark.udf import ModelUdf

_BLOCK = 16 << 20
_BLOCKS_A_WRITE = 4
"""A task's own data must stay under Spark's limit on a message."""


class InferenceTransformer(Transformer, HasInputCols, HasOutputCol, MLReadable["InferenceTransformer"], MLWritable):
    """Adds the result of `udf` as `outputCol`.

    Args:
        udf: What one of the model factories returned.
        inputCol: The column to read; or `inputCols`, for a UDF of several.
    """

    def __init__(
        self,
        udf: ModelUdf,
        inputCol: str | None = None,
        outputCol: str = "result",
        *,
        inputCols: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        job_of(udf)
        if inputCol and inputCols:
            raise OptionError("Pass inputCol or inputCols, not both.")
        self.udf = udf
        self._set(inputCols=list(inputCols or [inputCol or "text"]), outputCol=outputCol)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return with_inference(dataset, self.getOutputCol(), self.udf(*self.getInputCols()))

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader["InferenceTransformer"]:
        return _Reader()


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
