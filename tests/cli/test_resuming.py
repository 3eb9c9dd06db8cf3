import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pyarrow.parquet as pq
import pytest

FILES, ROWS = 4, 5


@pytest.mark.slow
def test_a_killed_job_resumes_with_each_row_exactly_once(spark, translate, marian, tmp_path):
    source, out, checkpoint = tmp_path / "in", tmp_path / "out", tmp_path / "checkpoint"
    source.mkdir()
    for file in range(FILES):
        rows = (json.dumps({"id": file * ROWS + row, "text": f"Shop {row}."}) for row in range(ROWS))
        (source / f"{file}.jsonl").write_text("\n".join(rows))
        os.utime(source / f"{file}.jsonl", (1e9, 1e9 + file * 1e7))  # Months apart.
    arguments = [source, "-o", out, "--checkpoint", checkpoint]
    quick = ["--conf=spark.ui.enabled=false", "--conf=spark.driver.extraJavaOptions=-XX:TieredStopAtLevel=1"]
    line = [
        sys.executable,
        "-m",
        "sparkinfer.cli",
        "translate",
        *arguments,
        "-m",
        marian,
        "--master=local[1]",
    ]
    with subprocess.Popen([*line, *quick]) as job:
        # The second step has begun to write.
        while not ((checkpoint / "stream/commits/0").exists() and len(list(out.glob("part-*"))) > 3):
            assert job.poll() is None
            time.sleep(0.01)
        for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    finished = spark.read.parquet(str(out)).count()
    assert 0 < finished < FILES * ROWS

    ran = translate(*arguments, "--files-per-step", 3)
    assert ran.err.startswith(f"{FILES * ROWS - finished} rows in "), ran.err
    assert sorted(row.id for row in spark.read.parquet(str(out)).collect()) == list(range(FILES * ROWS))
    assert sorted(pq.read_table(out)["id"].to_pylist()) == list(range(FILES * ROWS))


def test_a_checkpoint_belongs_to_one_job(translate, tmp_path):
    source, out, checkpoint = tmp_path / "a.csv", tmp_path / "out", tmp_path / "checkpoint"
    source.write_text("id;text\n007;Good.\n")
    arguments = [source, "-o", out, "--checkpoint", checkpoint]
    assert translate(*arguments).err.startswith("1 row in ")
    assert translate(*arguments, "--batch-size", 2).err.startswith("0 rows in ")
    assert pq.read_table(out)["id"].to_pylist() == ["007"]
    assert "num-beams was None, not 2" in translate(*arguments, "--num-beams", 2).refusal
    assert "exists" in translate(source, "-o", out, "--checkpoint", tmp_path / "new").refusal

    source.write_text("id;text\n007;Good.\n008;Added.\n")
    assert "has changed" in translate(*arguments).refusal
    shutil.rmtree(out)
    assert "does not have their rows" in translate(*arguments).refusal
    (checkpoint / "sparkinfer/later.txt").write_text('{"format": 2}')
    assert "another format" in translate(*arguments).refusal
