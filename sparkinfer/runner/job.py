"""The small description of a model at work that the driver makes and the workers receive."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from sparkinfer.backends.base import Order, Placement, Request, Setup
from sparkinfer.backends.compiled import USER_FILE
from sparkinfer.backends.registry import BACKENDS, choose
from sparkinfer.backends.tensorrt.backend import TensorRT
from sparkinfer.errors import OptionError
from sparkinfer.logs import log
from sparkinfer.models.cache import Cache, Entry
from sparkinfer.models.prepared import NO_MODEL, open_model, prepare
from sparkinfer.models.source import ModelName, Source, resolve
from sparkinfer.options import CommonOptions, Default, Device, Options, check_keywords
from sparkinfer.tasks.base import Task
from sparkinfer.tasks.catalogue import TaskType, task_for, task_on
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.inherited_arguments import with_pipeline_settings, with_saved_options
from sparkinfer.tasks.tensors import TensorTask

NO_SOURCE = Source("no model", None, None, Path)


@dataclass(frozen=True)
class Job:
    task_type: TaskType
    arguments: Mapping[str, Any]
    """The task's own, such as `top_k`."""
    options: Options
    source: str
    revision: str | None
    on_hub: bool
    backend: str | None
    """None where no model runs."""
    files: Mapping[str, Entry]
    """The prepared model under "model", and whatever else the backend loads."""
    settled: Mapping[str, Any] = field(default_factory=dict)
    """The task's attribute of this name, from the driver. It is not saved, so each load works it out anew."""
    backend_reason: str | None = None
    """Why no faster backend was taken."""
    backend_on_gpu: str | None = None
    """The one that workers with a GPU try first, if another."""
    version: str | None = None
    """That of the source's files."""
    array_depth: int = 0
    """How many levels of arrays hold the task's inputs and its results: one for each `each`."""
    text_backend: str | None = None
    """For a model that embeds images and texts alike, the backend of its tower for text."""
    runs_text_tower: bool = False

    def for_text(self) -> "Job":
        """What serves a string column, where the task `also_embeds_text`."""
        files, options = {"model": self.files["model"]}, replace(self.options, engine=None)
        if self.backend and not BACKENDS[self.backend].automatic:  # A compiled graph has only the tower for images.
            options = replace(options, backend="auto")
        backends: dict[str, Any] = {"backend": self.text_backend, "backend_on_gpu": None, "text_backend": None}
        return replace(self, task_type=Embedding, options=options, files=files, runs_text_tower=True, **backends)

    def task(self) -> Task[Any]:
        prepared = self.files.get("model")
        model = open_model(prepared.local(), self.options.trust_remote_code) if prepared else NO_MODEL
        model = model.text_tower if self.runs_text_tower else model
        return self.task_type(model, self.options, **self.arguments, **self.settled)

    def setup(self, task: Task[Any], placement: Placement) -> Setup:
        files = {name: entry.local() for name, entry in self.files.items()}
        built_for = request_of(task) if self.backend and BACKENDS[self.backend].builds_in_request else None
        return Setup(task.model, self.options.precision, placement, files, built_for)

    @property
    def device(self) -> Device:
        """Some backends have no use for the CPU that "auto" may fall back to."""
        needs_gpu = self.backend and BACKENDS[self.backend].needs_gpu
        return 0 if needs_gpu and self.options.device == "auto" else self.options.device

    def info(self) -> dict[str, Any]:
        arguments = {} if self.task_type is TensorTask else self.arguments  # Its one argument is an Arrow type.
        return {
            "task": self.task_type.name,
            "model": self.source,
            "revision": self.revision,
            "backend": self.backend,
            "backend_on_gpu": self.backend_on_gpu or self.backend,
            "backend_reason": self.backend_reason,
            "options": {**arguments, **asdict(self.options)},
            **({"array_depth": self.array_depth} if self.array_depth else {}),
        }


def request_of(task: Task[Any]) -> Request:
    return Request(task.window, task.settings)


def plan(task_type: TaskType, model: ModelName | None, keywords: Mapping[str, Any], **arguments: Any) -> Job:
    """Checks the request, pins and prepares the model, and chooses a backend. It never touches a GPU."""
    return _plan(task_type, model, keywords, arguments, was_saved=False)


def plan_saved(task_type: TaskType, model: ModelName | None, keywords: Mapping[str, Any], **arguments: Any) -> Job:
    """Plans a job that was accepted when it was saved, perhaps by a release that refused less."""
    return _plan(task_type, model, keywords, arguments, was_saved=True)


def _plan(
    task_type: TaskType,
    model: ModelName | None,
    keywords: Mapping[str, Any],
    arguments: Mapping[str, Any],
    was_saved: bool,
) -> Job:
    check_keywords(keywords, task_type.keywords)
    cache = Cache(keywords.get("cache_dir"))
    source = NO_SOURCE if model is None and task_type.model_is_optional else resolve(model, keywords, cache)
    if source.saved_job.get("task") == task_type.name:
        was_saved |= all(isinstance(value, Default) for value in arguments.values())
    given = with_saved_options(
        task_type, source.saved_job, with_pipeline_settings(task_type, source.settings, {**arguments, **keywords})
    )
    left_out = {name for name, value in given.items() if isinstance(value, Default)}
    given = {name: value.value if isinstance(value, Default) else value for name, value in given.items()}
    given.setdefault("on_error", task_type.default_on_error)
    if given.get("engine"):
        given["engine"] = os.fspath(given["engine"])
    options = Options(**{f.name: given[f.name] for f in fields(Options) if f.name in given})
    arguments = {name: value for name, value in given.items() if name not in CommonOptions.__annotations__}
    if task_type.model_is_optional and source.saved_job.get("model") == NO_SOURCE.name:
        source = NO_SOURCE
    files = {}
    if source is not NO_SOURCE:
        files["model"] = prepare(source, task_type.output, arguments.get("task"), options.trust_remote_code, cache)
        medium = open_model(files["model"].local(), options.trust_remote_code).spec.medium
        if (stand_in := task_on(medium, task_type)) is not task_type:  # It has defaults of its own.
            task_type, arguments = stand_in, {name: arguments[name] for name in arguments if name not in left_out}
    job = Job(task_type, arguments, options, source.name, source.revision, source.on_hub, None, files)
    task = job.task()
    if not was_saved:
        task.refuse_mistakes()
    job = _with_backend(replace(job, settled=task.settled, version=source.version), task, cache)
    if task.also_embeds_text:
        text_job = job.for_text()
        text_task = text_job.task()
        if not was_saved:
            text_task.refuse_mistakes()
        job = replace(job, text_backend=_with_backend(text_job, text_task, cache).backend)
    return job


def _with_backend(job: Job, task: Task[Any], cache: Cache) -> Job:
    if task.spec.output is None:
        if job.options.engine or job.options.backend not in ("auto", "torch", "transformers"):
            raise OptionError("No model runs here, so there is no backend to choose. Leave it out.")
        return job
    choice = choose(Order(task.model, job.files["model"].key, request_of(task), job.options, cache))
    log.info(
        "%s runs on the %s backend%s", job.source, choice.backend, f", because {choice.reason}" if choice.reason else ""
    )
    return replace(
        job,
        backend=choice.backend,
        backend_reason=choice.reason,
        backend_on_gpu=choice.on_gpu,
        files={**job.files, **choice.files},
    )


def plan_own_task(model: ModelName, keywords: Mapping[str, Any]) -> Job:
    """Plans the task that the model's architecture was trained for, where the user has named none."""
    source = resolve(model, keywords, Cache(keywords.get("cache_dir")))
    return plan(task_for(source), model, keywords)


def plan_engine(name: str, engine: Entry, result_type: pa.DataType, options: Options) -> Job:
    """Plans a TensorRT engine on array columns, where there is no model to prepare and no backend to choose."""
    return Job(TensorTask, {"result_type": result_type}, options, name, None, False, TensorRT.name, {USER_FILE: engine})
