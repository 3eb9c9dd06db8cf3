"""A run that survives being killed: a stream over the input's files, with Spark's exactly-once file sink."""

import json
from typing import Any

from click import ClickException
from pyspark.sql import DataFrame, SparkSession, functions

from sparkinfer.cli.places import files_of, holds, list_files, literally, local, locate, shown
from sparkinfer.cli.reading import Input, Opened
from sparkinfer.cli.writing import Output

FORMAT = 1
"""Of the records in a checkpoint's `sparkinfer` folder. A run may add one, and never changes one."""

# These change how fast the rows come, and not what they are: a job killed for memory may need them changed.
_FREE = ("batch_size", "device")


class Checkpoint:
    def __init__(self, spark: SparkSession, source: Opened, output: Output) -> None:
        assert output.checkpoint
        self._spark, self._source, self._output = spark, source, output
        self._place = locate(output.checkpoint)
        self._name = f"The checkpoint {shown(self._place)}"
        for other in (source.place, output.place):
            if holds(other, self._place) or holds(self._place, other):
                raise ClickException(f"{self._name} overlaps {shown(other)}. Give it a folder of its own.")
        self._records = self._read_records()
        self.is_resumed = bool(self._records)
        if not self.is_resumed:
            output.check_free(spark)
        elif self._has("stream/commits") and not output.exists(spark):
            raise ClickException(
                f"{self._name} has finished files, and {shown(output.place)} does not have their rows. Name "
                "the same --output as before, or a new --checkpoint."
            )

    def claim(self, given: Input, info: dict[str, Any], model_key: object) -> None:
        """Records what this run is, and refuses it if the earlier runs were something else."""
        source, output = self._source, self._output
        job = {
            "input": shown(source.place),
            "columns": source.frame.schema.simpleString(),
            "column": source.text,
            **{name: getattr(given, name) for name in ("encoding", "delimiter", "skip_rows")},
            "output": shown(output.place),
            "output_format": output.format,
            "result_column": output.result_column,
            "task": info["task"],
            "model": info["model"],
            "model's version": model_key,
            **{name: value for name, value in info["options"].items() if name not in _FREE},
        }
        files = {file.place: [file.size, file.modified] for file in source.files}
        record = json.dumps({"format": FORMAT, "job": job, "files": files})
        job = json.loads(record)["job"]
        again = "use a new --checkpoint and --output"
        for earlier in self._records:
            for name in job | earlier["job"]:
                if (was := earlier["job"].get(name)) != job.get(name):
                    raise ClickException(
                        f"{self._name} belongs to a run whose {name.replace('_', '-')} was {was!r}, not "
                        f"{job.get(name)!r}. Run it as before, or {again}."
                    )
            for place, stamp in earlier["files"].items():
                if files.get(place, stamp) != stamp:
                    raise ClickException(
                        f"{shown(place)} has changed since the checkpoint was made, and Spark reads each "
                        f"file only once. Put new rows in new files, or {again}."
                    )
        if not any(files.keys() <= earlier["files"].keys() for earlier in self._records):
            one_row = self._spark.range(0, 1, 1, 1).select(functions.lit(record))
            one_row.write.mode("append").text(f"{self._place}/sparkinfer")

    def rows(self) -> DataFrame:
        # By default Spark passes over a file that is a week older than the newest.
        return self._source.stream({"maxFilesPerTrigger": self._output.files_per_step, "maxFileAge": "36500d"})

    def write(self, frame: DataFrame) -> None:
        output = self._output
        writer = frame.writeStream.trigger(availableNow=True).option("checkpointLocation", f"{self._place}/stream")
        if output.table:
            query = writer.toTable(output.table)
        else:
            query = writer.options(**output.options).start(output.place, output.format)
        try:
            query.awaitTermination()
        finally:
            query.stop()
        if output.table:
            self._spark.catalog.refreshTable(output.table)
        elif folder := local(output.place):
            # Spark reads only the files in the sink's log. Other readers would also take a killed step's.
            kept = files_of(self._spark.read.load(literally(output.place), output.format, frame.schema))
            for file in folder.glob("part-*"):
                if locate(str(file)) not in kept:
                    file.unlink()
                    file.with_name(f".{file.name}.crc").unlink(missing_ok=True)

    def _has(self, folder: str) -> bool:
        return bool(list_files(self._spark, literally(f"{self._place}/{folder}")))

    def _read_records(self) -> list[dict[str, Any]]:
        if not self._has("sparkinfer"):
            if self._has(""):
                raise ClickException(f"{self._name} has files that sparkinfer did not write. Name a new folder.")
            return []
        lines = self._spark.read.text(literally(f"{self._place}/sparkinfer")).collect()
        try:
            records = [json.loads(line) for (line,) in lines]
            if all(record["format"] == FORMAT for record in records):
                return records
        except (ValueError, KeyError, TypeError):
            pass
        raise ClickException(
            f"{self._name} is damaged, or from a release with another format. Finish it with the release "
            "that began it, or use a new --checkpoint and --output."
        )
