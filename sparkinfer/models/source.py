"""Where a model comes from, pinned to one version of its files."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from sparkinfer.errors import ModelError, OptionError
from sparkinfer.models import hub, in_memory, manifest, registry
from sparkinfer.models.cache import Cache, Store, key_of, stamp
from sparkinfer.models.filesystem import as_path
from sparkinfer.models.pipeline_settings import pipeline_settings


class _Saves(Protocol):
    save_pretrained: Any


ModelName = str | os.PathLike[str] | _Saves
"""A Hub name, a folder, an MLflow URI, or a pipeline or model in memory."""


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None
    identity: object
    """JSON that changes whenever the files do."""
    fetch: Callable[[], Path]
    """Gives a folder with the files. Called only when the model is not yet prepared."""
    label: str | None = None
    """For the cache's listing, where the name is no use."""
    on_hub: bool = False
    complete: bool = True
    """False if the Hub could not tell which files the model has."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those of the pipeline that the model came in."""
    saved_job: Mapping[str, Any] = field(default_factory=dict)
    """The description that `log_model` stored with it."""


def resolve(model: ModelName | None, keywords: Mapping[str, Any], cache: Cache) -> Source:
    revision, token, tokenizer = (keywords.get(name) for name in ("revision", "token", "tokenizer"))
    if not isinstance(model, str | os.PathLike):
        if model is None or not hasattr(model, "save_pretrained"):
            raise OptionError(
                f"model must be a Hub name, a folder, an MLflow URI, a pipeline or a model, not {type(model)}."
            )
        entry = in_memory.save(model, tokenizer, cache)
        source = Source(entry.key, None, entry.key, entry.local, settings=pipeline_settings(model))
    elif tokenizer is not None:
        raise OptionError("tokenizer goes with a model in memory. Save it into the model's folder instead.")
    elif isinstance(model, str) and model.startswith(("models:/", "runs:/")):
        source = _logged(registry.look_up(model), token, cache)
    elif str(model) and as_path(model).is_dir():
        source = _folder(as_path(model).resolve())
    elif isinstance(model, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        return _hub(model, revision, token, cache)
    else:
        raise ModelError(f"{str(model)!r} is neither a folder on the driver nor a Hub name such as 'org/model'.")
    if revision is not None:
        raise OptionError(f"revision applies to Hub models, and {source.name} is not one. Leave it out.")
    return source


def _folder(folder: Path) -> Source:
    if sealed := manifest.contents(folder):  # Each load of a saved model unpacks it to a new place.
        return Source(str(folder), None, sealed, lambda: folder, label="saved")
    files = sorted(file for pattern in ("*", "[0-9]_*/*") for file in folder.glob(pattern) if file.is_file())
    return Source(str(folder), None, list(map(stamp, files)), lambda: folder)


def _hub(name: str, revision: str | None, token: hub.Token, cache: Cache) -> Source:
    commit = hub.pin(name, revision, token, cache)
    files = hub.wanted_files(name, commit, token, cache)
    fetch = partial(hub.download, name, commit, files, token, cache)
    # What another program left in the Hub's cache may be only a part, and must not stand for the commit.
    identity = [name, commit, None if files else sorted(file.name for file in fetch().iterdir())]
    return Source(name, commit, identity, fetch, on_hub=True, complete=bool(files))


def _logged(logged: registry.Logged, token: hub.Token, cache: Cache) -> Source:
    if logged.hub:
        return replace(_hub(*logged.hub, token, cache), settings=logged.settings)
    fetch = partial(Store.of_node().get, key_of("mlflow", logged.uuid), logged.download)
    return Source(logged.uri, logged.version, logged.uuid, fetch, settings=logged.settings, saved_job=logged.saved_job)
