"""A job as a folder that opens on another machine, with an empty cache, and in any later release."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparkinfer.backends.compiled import USER_FILE
from sparkinfer.backends.onnx.encoder import MODEL_FILE
from sparkinfer.backends.onnx.prepare import ENGINE_FILE
from sparkinfer.errors import ModelError, OptionError
from sparkinfer.models.manifest import copy_sealed
from sparkinfer.models.registry import JOB_FILE, SAVED_MODEL
from sparkinfer.options import CommonOptions
from sparkinfer.runner.job import NO_SOURCE, Job, plan_saved
from sparkinfer.tasks.catalogue import BY_NAME

FORMAT = 1


def check_savable(job: Job) -> None:
    if job.task_type.name not in BY_NAME:
        raise OptionError(f"A {job.task_type.name}_udf cannot be saved, or be a stage. Call it with with_inference.")


def save(job: Job, folder: Path, always_weights: bool) -> None:
    """A Hub model is saved as its name and commit, unless `always_weights`. Any other brings its weights."""
    check_savable(job)
    saved = {"format": FORMAT, **job.info()}
    del saved["backend"], saved["backend_on_gpu"], saved["backend_reason"]  # The next machine chooses again.
    folder.mkdir(parents=True, exist_ok=True)
    if job.files and (always_weights or not job.on_hub):
        copy_sealed(job.files["model"].local(), folder / SAVED_MODEL)
    if job.files and not job.on_hub:
        saved["model"] = saved["revision"] = None
    if USER_FILE in job.files:
        copy_sealed(job.files[USER_FILE].local(), folder / USER_FILE)
        saved["options"]["engine"] = None
    (folder / JOB_FILE).write_text(json.dumps(saved, indent=1), encoding="utf-8")


def load(folder: Path, cache_dir: Path | None = None) -> Job:
    saved = json.loads((folder / JOB_FILE).read_bytes())
    if saved["format"] > FORMAT:
        raise ModelError(
            f"This model was saved in format {saved['format']}, by a later sparkinfer. Upgrade to open it."
        )
    return replace(_plan(saved, folder, cache_dir), array_depth=saved.get("array_depth", 0))


def _plan(saved: dict[str, Any], folder: Path, cache_dir: Path | None) -> Job:
    given: dict[str, Any] = saved["options"]
    keywords = {name: given.pop(name) for name in list(given) if name in CommonOptions.__annotations__}
    keywords["cache_dir"] = cache_dir
    for engine in (folder / USER_FILE / name for name in (MODEL_FILE, ENGINE_FILE)):
        if engine.is_file():
            keywords["engine"] = engine
    if (folder / SAVED_MODEL).is_dir():
        return plan_saved(BY_NAME[saved["task"]], folder / SAVED_MODEL, keywords, **given)
    model = None if saved["model"] == NO_SOURCE.name else saved["model"]
    return plan_saved(BY_NAME[saved["task"]], model, keywords | {"revision": saved["revision"]}, **given)
