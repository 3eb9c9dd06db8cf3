"""Models that MLflow stores: its transformers and sentence-transformers flavors, and our own."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkinfer.errors import ModelError, SparkInferError
from sparkinfer.models.filesystem import node_folder
from sparkinfer.models.pipeline_settings import task_settings

SAVED_MODEL = "model"
"""The folder of the weights within whatever we save."""
JOB_FILE = "job.json"
LOADER = "sparkinfer.mlflow"


@dataclass(frozen=True)
class Logged:
    uri: str
    """With an alias or a stage replaced by the version that it means now."""
    version: str | None
    uuid: str
    parts: list[str]
    """The artifact folders that together make a transformers folder."""
    hub: tuple[str, str | None] | None
    """The name and the revision, where MLflow kept only those."""
    settings: dict[str, Any]
    saved_job: dict[str, Any]

    def download(self, target: Path) -> None:
        with _mlflow(self.uri) as mlflow, tempfile.TemporaryDirectory(dir=node_folder()) as temporary:
            root = Path(mlflow.artifacts.download_artifacts(self.uri, dst_path=temporary)).resolve()
            for part in self.parts:
                if not all(path.resolve().is_relative_to(root) for path in [root / part, *(root / part).rglob("*")]):
                    raise ModelError(f"{self.uri} points outside its own folder, at {part!r}. Log the model again.")
                shutil.copytree(root / part, target, dirs_exist_ok=True)


def look_up(uri: str) -> Logged:
    with _mlflow(uri) as mlflow:
        version = None
        if named := re.fullmatch(r"models:/([^/@]+)([/@])([^/]+)/?", uri):
            name, kind, version = named.groups()
            client = mlflow.MlflowClient()
            if kind == "@":
                version = client.get_model_version_by_alias(name, version).version
            elif not version.isdigit():
                stages = None if version.lower() == "latest" else [version]
                version = max(int(found.version) for found in client.get_latest_versions(name, stages))
            version, uri = str(version), f"models:/{name}/{version}"
        info = mlflow.models.get_model_info(uri)
    pyfunc, flavor = info.flavors.get("python_function", {}), info.flavors.get("transformers")
    hub, settings, saved_job = None, {}, {}
    if flavor and flavor.get("peft_adaptor"):
        raise ModelError(f"{uri} holds an adapter. Log model.merge_and_unload() instead.")
    if flavor:
        parts = [flavor.get("model_binary", ""), *(f"components/{name}" for name in flavor.get("components", []))]
        hub = None if parts[0] else (flavor["source_model_name"], flavor.get("source_model_revision"))
        settings = task_settings(flavor.get("task", "")) | (pyfunc.get("config") or {})
    elif "sentence_transformers" in info.flavors:
        parts = ["model.sentence_transformer"]
    elif pyfunc.get("loader_module") == LOADER:
        parts = [f"{pyfunc['data']}/{SAVED_MODEL}"]
        with _mlflow(uri) as mlflow, tempfile.TemporaryDirectory(dir=node_folder()) as temporary:
            repository = mlflow.store.artifact.artifact_repository_registry.get_artifact_repository(uri)
            file = repository.download_artifacts(f"{pyfunc['data']}/{JOB_FILE}", temporary)
            saved_job = json.loads(Path(file).read_bytes())
    else:
        raise ModelError(
            f"{uri} has the flavors {', '.join(info.flavors)}. Log it with mlflow.transformers or "
            "mlflow.sentence_transformers."
        )
    return Logged(uri, version, info.model_uuid, parts, hub, settings, saved_job)


@contextmanager
def _mlflow(uri: str) -> Iterator[Any]:
    try:
        import mlflow
    except ImportError as error:
        raise ModelError(f"{uri} needs MLflow. Install sparkinfer's `mlflow` extra on the driver.") from error
    registry = mlflow.get_registry_uri()
    # MLflow 2 looks in the workspace's own registry unless told of Unity Catalog.
    unity = re.match(r"models:/[^./]+\.[^./]+\.[^./]+[/@]", uri) and re.fullmatch("databricks(://.*)?", registry)
    try:
        if unity:
            mlflow.set_registry_uri(registry.replace("databricks", "databricks-uc", 1))
        yield mlflow
    except SparkInferError:
        raise
    except (mlflow.exceptions.MlflowException, FileNotFoundError, ValueError) as error:
        raise ModelError(f"MLflow cannot give {uri}. Check the name and the tracking URI. {error}") from error
    finally:
        if unity:
            mlflow.set_registry_uri(registry)
