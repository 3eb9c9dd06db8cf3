"""The examples through the real spark-submit, and the files in conf/."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyspark
import pytest

from sparkinfer import build_engine, translation_udf
from sparkinfer.spark.devices import local_indices
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.ner import Ner
from tests.helpers import assert_same_entities, assert_same_labels, generate, pipeline, run
from tests.tensorrt import double
from tests.tiny import SENTENCES

ROOT = Path(__file__).parents[1]
CONF, EXAMPLES = ROOT / "conf", ROOT / "examples"
TEXTS = [text for text in SENTENCES if len(text) < 46]
SETTINGS = {
    "spark.ui.enabled": "false",
    "spark.sql.shuffle.partitions": 2,
}
PATIENCE = 300


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def launch(tmp_path):
    """Starts spark-submit, and leaves none of its processes behind."""

    @contextmanager
    def launch(*arguments, master="local[1]", command=("spark-submit",), conf=None, env=None):
        settings = [f"--conf={name}={value}" for name, value in (SETTINGS | (conf or {})).items()]
        environment = os.environ | {
            "PATH": os.pathsep.join([f"{tmp_path}/bin", str(Path(sys.executable).parent), os.environ["PATH"]]),
            "SPARK_HOME": pyspark.__path__[0],
            "PYSPARK_PYTHON": sys.executable,
        }
        with (tmp_path / "stderr").open("w") as errors:
            process = subprocess.Popen(
                [*command, "--master", master, *settings, *arguments],
                cwd=tmp_path,
                env=environment | (env or {}),
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,
            )
        with process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                print((tmp_path / "stderr").read_text()[-5000:])

    return launch


@pytest.fixture
def submit(launch):
    def submit(*arguments, **keywords):
        with launch(*arguments, **keywords) as process:
            printed = process.communicate(timeout=PATIENCE)[0]
            assert process.returncode == 0, printed
            return printed

    return submit


def write_rows(file, ids):
    file.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"id": ids, "text": [TEXTS[i] for i in ids]}), file)


def read_column(folder, column, count):
    """In the order of the ids, each of which must be there once."""
    table = pq.read_table(folder).sort_by("id")
    assert list(map(int, table["id"].to_pylist())) == list(range(count))
    return table[column].to_pylist()


def rows_computed(printed):
    return int(re.search(r"^rows +(\d+)$", printed, re.MULTILINE)[1])


@pytest.mark.slow
def test_the_batch_job_runs_offline_on_a_packed_environment(submit, translator, tmp_path):
    model = translator("marian")
    write_rows(tmp_path / "in" / "0.parquet", range(len(TEXTS)))
    # Prepared here, where transformers is already imported.
    translation_udf(shutil.copytree(model, tmp_path / "bundle" / "model"))
    # Packing a real environment takes minutes. This one notes who starts it, and hands over to ours.
    note = f'echo "$HF_HUB_OFFLINE $0 $*" >> {tmp_path}/started\nexec {sys.executable} "$@"'
    with tarfile.open(tmp_path / "bundle" / "environment.tar.gz", "w:gz") as archive:
        archive.add(script(tmp_path / "python", note), "bin/python")
    printed = submit(
        *("--properties-file", CONF / "cpu.properties"),
        *(EXAMPLES / "batch.py", "in", "out", "--model", "bundle/model"),
        command=(EXAMPLES / "offline" / "submit.sh", "bundle"),
        master="local-cluster[1,1,4096]",
        conf={"spark.executor.cores": 1, "spark.executorEnv.SPARKINFER_LOCAL_DIR": tmp_path / "executor"},
    )
    assert read_column(tmp_path / "out", "translation", len(TEXTS)) == generate(model, TEXTS)
    assert rows_computed(printed) == len(TEXTS)
    started = (tmp_path / "started").read_text()
    assert re.search(r"^1 /\S+/bin/python \S+batch.py", started, re.MULTILINE)
    assert "./environment/bin/python -m pyspark.daemon" in started


@pytest.mark.slow
def test_the_stream_takes_files_as_they_arrive_and_keeps_a_broken_line(launch, encoder, tmp_path):
    model = encoder("bert", "token")
    expected = run(Ner, model, TEXTS)
    lines = [json.dumps({"id": str(i), "text": text}) for i, text in enumerate(TEXTS)]
    (tmp_path / "in").mkdir()
    with launch(EXAMPLES / "streaming.py", "in", "out", "checkpoint", "--model", model) as process:
        for batch, part in enumerate([lines[:3], [*lines[3:], "{broken"]]):
            file = tmp_path / f"{batch}.json"
            file.write_text("\n".join(part))
            if batch:
                os.utime(file, (time.time() - 30 * 86400,) * 2)  # A month late.
            file.rename(tmp_path / "in" / file.name)
            deadline = time.time() + PATIENCE
            while not (tmp_path / "checkpoint" / "commits" / str(batch)).exists():
                assert process.poll() is None, process.stdout.read()
                assert time.time() < deadline
                time.sleep(0.1)
    *rows, broken = pq.read_table(tmp_path / "out").sort_by("id").to_pylist()
    assert_same_entities([row["entities"]["result"] for row in rows], expected)
    assert broken["_corrupt_record"] == "{broken"


@pytest.mark.slow
def test_the_nightly_job_does_each_row_once_after_a_kill_and_with_late_rows(submit, encoder, tmp_path):
    model = encoder("bert", "embedding")
    expected = run(Embedding, model, TEXTS[:7])
    night = (EXAMPLES / "nightly.py", "in", "out", "--model", model)
    write_rows(tmp_path / "in" / "first.parquet", [2, 3, 4, 5, 5])
    assert rows_computed(submit(*night)) == 4

    # As a kill during the commit leaves it: one task's file has not been moved into place.
    [folder] = (tmp_path / "out").iterdir()
    part = max(folder.glob("*.parquet"), key=lambda file: pq.read_metadata(file).num_rows)
    lost = pq.read_metadata(part).num_rows
    assert 0 < lost < 4
    task = folder / "_temporary" / "0" / "task_202601010200000000000000000000000_0001_m_000000"
    task.mkdir(parents=True)
    part.rename(task / part.name)
    (folder / "_SUCCESS").unlink()

    write_rows(tmp_path / "in" / "second.parquet", [0, 1, 2, 6])
    assert rows_computed(submit(*night)) == lost + 3
    np.testing.assert_allclose(read_column(tmp_path / "out", "vector", 7), expected, atol=1e-5)


@pytest.mark.slow
def test_the_tensorrt_job_labels_sentences_on_a_discovered_gpu(submit, encoder, tmp_path):
    model = encoder("bert", "sequence")
    with double.installed():
        engine = build_engine(model, tmp_path / "sentiment.trt", precision="float32")
    (tmp_path / "sentences.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    script(tmp_path / "bin" / "nvidia-smi", "echo 1")
    printed = submit(
        *("--properties-file", CONF / "gpu.properties", EXAMPLES / "tensorrt_sentiment.py"),
        *("sentences.txt", "out", "--model", model, "--engine", engine, "--batch-size", "1"),
        master="local-cluster[1,4,4096]",
        conf={
            "spark.worker.resource.gpu.amount": 1,
            "spark.worker.resource.gpu.discoveryScript": CONF / "find-gpus.sh",
        },
        env={"PYTHONPATH": str(double.FOLDER)},
    )
    rows = [json.loads(line) for f in (tmp_path / "out").glob("*.json") for line in f.read_bytes().splitlines()]
    rows.sort(key=lambda row: TEXTS.index(row["text"]))
    assert_same_labels(rows, pipeline("text-classification", model)(TEXTS))
    assert f"{len(TEXTS)} rows in {len(TEXTS)} batches on cuda:1\n" in printed
    assert float(re.search("Mean batch latency: (.+) ms", printed)[1]) > 0


def find_gpus(folder, nvidia_smi, visible=None):
    environment = {"PATH": f"{script(folder / 'nvidia-smi', nvidia_smi).parent}:{os.defpath}"}
    environment |= {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    return subprocess.run([CONF / "find-gpus.sh"], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("visible", "addresses"),
    [
        (None, ["0", "1", "2", "3"]),
        ("3, 1", ["3", "1"]),
        ("GPU-8932f937,MIG-4d1c", ["GPU-8932f937", "MIG-4d1c"]),
        ("2,-1,0", ["2"]),
        ("-1", []),
        ("", []),
    ],
)
def test_discovery_gives_the_gpus_that_cuda_can_see(tmp_path, visible, addresses):
    found = find_gpus(tmp_path, r"printf '0\n1\n2\n3\n'", visible)
    assert json.loads(found.stdout) == {"name": "gpu", "addresses": addresses}
    assert local_indices(addresses, visible) == list(range(len(addresses)))


def test_discovery_fails_with_the_reason_when_the_driver_does(tmp_path):
    found = find_gpus(tmp_path, "echo Driver/library version mismatch; exit 18")
    assert (found.returncode, found.stdout) == (1, "")
    assert "version mismatch" in found.stderr


@pytest.mark.parametrize(("name", "tasks"), [("gpu", 1), ("gpu-shared", 4)])
def test_the_gpu_properties_leave_no_core_or_gpu_idle(name, tasks):
    conf = dict(re.findall(r"^spark\.(\S+) (\S+)$", (CONF / f"{name}.properties").read_text(), re.MULTILINE))
    assert int(conf["executor.cores"]) / int(conf["task.cpus"]) == tasks
    assert int(conf["executor.resource.gpu.amount"]) / float(conf["task.resource.gpu.amount"]) == tasks


def test_the_job_definition_has_only_fields_that_databricks_knows():
    from databricks.sdk.service.jobs import JobSettings

    job = json.loads((CONF / "databricks-job.json").read_text())
    # The SDK drops the fields that its API lacks.
    assert JobSettings.from_dict(job).as_dict() == job
    file = job["tasks"][0]["spark_python_task"]["python_file"]
    assert (ROOT / file.removeprefix("/Workspace/Shared/sparkinfer/")).is_file()
