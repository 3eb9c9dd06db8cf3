import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import psutil
import pyarrow.parquet as pq
import pytest

from sparkinfer import OptionError
from sparkinfer.cli.planning import plan_job
from tests.files import files_in, write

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
    line = [
        sys.executable,
        "-m",
        "sparkinfer.cli",
        "translate",
        *arguments,
        "-m",
        marian,
        "--master=local[1]",
        "--conf=spark.ui.enabled=false",
    ]
    with subprocess.Popen(line) as job:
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
    assert "copy of a stream's output" in translate(shutil.copytree(out, tmp_path / "copy")).refusal
    assert "exists" in translate(source, "-o", out, "--checkpoint", tmp_path / "new").refusal

    source.write_text("id;text\n007;Good.\n008;Added.\n")
    assert "has changed" in translate(*arguments).refusal
    shutil.rmtree(out)
    assert "does not have their rows" in translate(*arguments).refusal
    (checkpoint / "sparkinfer/later.txt").write_text('{"format": 2}')
    assert "another format" in translate(*arguments).refusal


LONG = "shop " * 99


@pytest.fixture
def stopped(translate, tmp_path):
    """A run that has finished a.txt, and failed on a row of b.txt. Gives the way to run it again."""
    for time_, (name, text) in enumerate({"a.txt": "Good.", "b.txt": f"Who?\n{LONG}"}.items()):
        write(tmp_path / "in", {name: text})
        os.utime(tmp_path / "in" / name, (1e9, 1e9 + time_))

    def run(*more):
        places = (tmp_path / "in", "-o", tmp_path / "out", "--checkpoint", tmp_path / "checkpoint")
        return translate(*places, "--max-length", 40, "--max-new-tokens", 2, "--long-text", "error", *more)

    assert run().refusal.endswith("pass --on-error 'null'.\n")
    return run


def texts_in(folder):
    return sorted(pq.read_table(folder)["text"].to_pylist())


def test_a_failed_run_goes_on_with_the_flag_that_it_names(stopped, tmp_path):
    assert "on-error was 'raise', not 'report'" in stopped("--on-error", "report").refusal
    assert ": 1 failed" in stopped("--on-error", "null").err
    assert texts_in(tmp_path / "out") == ["Good.", "Who?", LONG]
    assert stopped("--long-text", "truncate").err.startswith("0 rows in ")


def test_a_failed_run_goes_on_with_the_mended_file_and_notices_what_moves_afterwards(stopped, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    write(source, {"b.txt": "Who?\nMended."})
    users = write(out, {"part-list.txt": "mine"})
    assert stopped().err.startswith("2 rows in ")
    assert users.items() <= files_in(out).items()
    (out / "part-list.txt").unlink()
    assert texts_in(out) == ["Good.", "Mended.", "Who?"]

    (source / "a.txt").unlink()
    write(source, {"a.txt.gz": gzip.compress(b"Good.")})
    assert re.search(r"a\.txt\.gz are already in the output.*a\.txt is gone", stopped().refusal)
    (source / "a.txt.gz").unlink()
    write(source, {"c.txt": "Shop."})
    assert re.match(r"Finished, and no longer in the input: \S+a\.txt.*\n1 row in ", stopped().err)

    part = max(out.glob("part-*"), key=lambda file: pq.read_metadata(file).num_rows)
    part.rename(tmp_path / "part")
    assert f"{part.name} was deleted" in stopped().refusal
    part.write_bytes(b"cut short")
    assert f"{part.name} was deleted or changed" in stopped().refusal
    (tmp_path / "part").rename(part)
    shutil.rmtree(out / "_spark_metadata")
    assert "lost its _spark_metadata" in stopped().refusal
    assert texts_in(out) == ["Good.", "Mended.", "Shop.", "Who?"]


def test_a_run_that_failed_before_its_first_row_may_change_its_options(translate, tmp_path):
    write(tmp_path, {"a.txt": LONG})
    line = (tmp_path / "a.txt", "-o", tmp_path / "out", "--checkpoint", tmp_path / "checkpoint", "--long-text", "error")
    assert "--on-error" in translate(*line, "--max-length", 9).refusal
    assert ": 1 failed" in translate(*line, "--max-length", 10, "--on-error", "report").err
    assert "max-length was 10, not 9" in translate(*line, "--max-length", 9, "--on-error", "report").refusal


def test_a_failed_file_that_was_set_aside_is_not_taken_for_finished(stopped, tmp_path):
    (tmp_path / "in/b.txt").rename(tmp_path / "b.txt")
    assert stopped().err.startswith("0 rows in ")
    (tmp_path / "b.txt").rename(tmp_path / "in/b.txt")
    assert "files with new names" in stopped("--on-error", "null").refusal
    (tmp_path / "in/b.txt").rename(tmp_path / "in/c.txt")
    assert stopped("--on-error", "null").err.startswith("2 rows in ")


def test_a_remote_run_resumes_under_any_spelling_and_without_the_options_of_a_later_release(
    viewfs, translate, tmp_path
):
    write(tmp_path, {"in/a.txt": "Good."})
    assert translate("viewfs://nn/p/in", "-o", "viewfs://nn/p/out", "--checkpoint", "viewfs:///p/c").status == 0
    (record,) = (tmp_path / "c/sparkinfer").glob("part-*")
    older = json.loads(record.read_text().replace('"viewfs://nn/p/in"', '"viewfs:///p/in"'))
    del older["run"], older["job"]["precision"]
    record.write_text(json.dumps(older))
    record.with_name(f".{record.name}.crc").unlink(missing_ok=True)
    part = next((tmp_path / "out").glob("part-*"))
    shutil.copy(part, part.with_name(f"part-00000-{uuid.uuid4()}-c000.snappy.parquet"))  # As a killed step leaves.

    write(tmp_path, {"in/b.txt": "Who?"})
    again = ("viewfs:///p/in", "-o", "viewfs:///p/out/", "--checkpoint", "viewfs://nn/p/c")
    assert "precision was 'auto'" in translate(*again, "--precision", "float32").refusal
    assert translate(*again).err.startswith("1 row in ")
    assert texts_in(tmp_path / "out") == ["Good.", "Who?"]
    assert [file.read_bytes() for file in tmp_path.glob("out/_leftovers/part-*")] == [part.read_bytes()]


def test_a_job_under_way_is_not_refused_for_what_an_earlier_release_accepted(encoder):
    model = str(encoder("bert", "embedding"))
    with pytest.raises(OptionError, match="not the name of a prompt"):
        plan_job("embedding", model, {"prompt": "query"})
    assert plan_job("embedding", model, {"prompt": "query"}, is_under_way=True).arguments == {"prompt": "query"}


def test_a_run_that_the_first_release_began_keeps_its_number_types_and_its_format(translate, tmp_path):
    """That release wrote Parquet to a name in .ndjson, and read every fraction as a double."""
    write(tmp_path, {"in/a.jsonl": '{"text": "Good.", "sums": [1.5]}'})
    assert translate(tmp_path / "in", "-o", tmp_path / "out.nd", "--checkpoint", tmp_path / "c").status == 0
    for file in [*tmp_path.glob("c/sparkinfer/*"), *tmp_path.glob("out.nd/_spark_metadata/*")]:
        if file.suffix == ".crc":
            file.unlink()
        else:
            file.write_text(file.read_text().replace("out.nd", "out.ndjson").replace('"run": 0, ', ""))
    out = (tmp_path / "out.nd").rename(tmp_path / "out.ndjson")

    for name in "bc":
        write(tmp_path, {f"in/{name}.jsonl": '{"text": "Who?", "sums": [12345678901234567.89]}'})
        assert translate(tmp_path / "in", "-o", out, "--checkpoint", tmp_path / "c").err.startswith("1 row in ")
    assert sorted(pq.read_table(out)["sums"].to_pylist()) == [[1.5], *[[12345678901234567.89]] * 2]


def test_a_checkpoint_belongs_to_one_subfolder_and_tokenizer(spark, command, marian, tmp_path):
    for step in ("checkpoint-1", "checkpoint-2"):
        shutil.copytree(marian, tmp_path / "run" / step, ignore=shutil.ignore_patterns("*.spm", "*token*", "vocab*"))
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.csv").write_text("text\nGood.\n")

    def run(subfolder, tokenizer):
        places = tmp_path / "in", "-o", tmp_path / "out", "--checkpoint", tmp_path / "state"
        return command("translate", *places, "-m", tmp_path / "run", "--subfolder", subfolder, "--tokenizer", tokenizer)

    assert run("checkpoint-1", marian).status == 0
    assert "whose model was" in run("checkpoint-2", marian).refusal
    assert "whose model's version was" in run("checkpoint-1", shutil.copytree(marian, tmp_path / "other")).refusal
