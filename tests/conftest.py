import gc
import os
import sys
from contextlib import chdir
from functools import cache
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    ORT_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    SPARK_LOCAL_IP="127.0.0.1",
    OMP_NUM_THREADS="1",
    # No JVM here lives long enough to repay the optimizing compiler, or the check of Spark's own bytecode.
    JAVA_TOOL_OPTIONS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:+UnlockDiagnosticVMOptions "
    "-XX:-BytecodeVerificationRemote",
)
ROOT = Path(__file__).parents[1]

settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` runs without pyspark, so it imports only the modules that are about GPUs."""
    about_gpus = collection_path.match("test_gpu*.py") or collection_path.match("tensorrt/*.py")
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py") and not about_gpus:
        return True
    return None


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    """Models are prepared afresh by each run. Downloads stay in the Hub's own cache: see `hub`."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRANSFORMERS_CACHE", str(folder))
        patch.setenv("SPARKINFER_LOCAL_DIR", str(tmp_path_factory.mktemp("node")))
        yield folder


@pytest.fixture(autouse=True)
def _quick_garbage_collection():
    """Closing a model collects garbage. That takes a third of a second if it must look through torch's own objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    from sparkinfer import logs

    logs._said.clear()


@pytest.fixture(scope="session")
def hub():
    """The folder of a real model."""
    from huggingface_hub import snapshot_download

    return cache(
        lambda name: Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"]))
    )


def _maker(name, tmp_path_factory, module="tests.tiny"):
    write, made = getattr(import_module(module), name), {}

    def make(*arguments, **keywords):
        key = repr((arguments, keywords))
        if key not in made:
            made[key] = write(tmp_path_factory.mktemp(arguments[0]), *arguments, **keywords)
        return made[key]

    return make


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return _maker("encoder", tmp_path_factory)


@pytest.fixture(scope="session")
def translator(tmp_path_factory):
    return _maker("translator", tmp_path_factory)


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return _maker("vision_model", tmp_path_factory, "tests.pictures")


@pytest.fixture(scope="session")
def start_spark(tmp_path_factory):
    """Gives a session of one kind at a time, all in one JVM. A module that needs another kind restarts it."""
    from pyspark import SparkConf, SparkContext

    from sparkinfer.spark.session import get_session

    folder = tmp_path_factory.mktemp("spark")
    common = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
    }
    running = {}

    def start(master="local[1]", **conf):
        if master not in running:
            if master == "local[1]":
                conf |= {"spark.python.daemon.module": "tests.worker_daemon", "spark.executorEnv.PYTHONPATH": str(ROOT)}
            while running:
                running.popitem()[1].stop()
            # Settings given at the JVM's launch would stay for every later session.
            # The interpreter is for the Connect server. The folder is for what workers leave, such as MLflow's mlruns.
            with mock.patch.dict(os.environ, PYSPARK_PYTHON=sys.executable), chdir(folder):
                SparkContext._ensure_initialized(conf=SparkConf().setAll(common.items()))
            running[master] = get_session(master, **conf)
        return running[master]

    yield start
    for session in running.values():
        session.stop()


@pytest.fixture(scope="module")
def spark(start_spark):
    return start_spark()


@pytest.fixture(scope="session")
def tracking(tmp_path_factory):
    """A real MLflow store on SQLite."""
    import mlflow

    folder = tmp_path_factory.mktemp("mlflow")
    mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
    with chdir(folder):  # MLflow makes a folder, mlruns, wherever it first opens a store.
        return mlflow.get_tracking_uri(), mlflow.create_experiment("tests", str(folder / "artifacts"))


@pytest.fixture(scope="module")
def store(tracking):
    """The id of an active run."""
    import mlflow

    uri, experiment = tracking
    mlflow.set_tracking_uri(uri)
    path = list(sys.path)
    with mlflow.start_run(experiment_id=experiment) as run:
        yield run.info.run_id
    sys.path[:] = path
