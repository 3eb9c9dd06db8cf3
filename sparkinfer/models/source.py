"""Where a model comes from, pinned to one version of its files."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from sparkinfer.errors import ModelError, OptionError
from sparkinfer.models import adapters, hub, in_memory, manifest, registry
from sparkinfer.models.cache import Cache, Store, key_of, stable_key, stamp
from sparkinfer.models.filesystem import as_path
from sparkinfer.models.json_files import inner_path, read_json
from sparkinfer.models.pipeline_settings import pipeline_settings


class _Saves(Protocol):
    save_pretrained: Any


ModelName = str | os.PathLike[str] | _Saves
"""A Hub name, a folder, an MLflow URI, or a pipeline or model in memory."""

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None
    identity: object
    """JSON that changes whenever the files do, those of `base` and `tokenizer` included."""
    fetch: Callable[[], Path]
    """Gives a folder with the files. Called only when the model is not yet prepared."""
    label: str | None = None
    """For the cache's listing, where the name is no use."""
    on_hub: bool = False
    """Whether the name and the revision are enough to find all of it again."""
    complete: bool = True
    """False if the Hub could not tell which files the model has."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those of the pipeline that the model came in."""
    saved_job: Mapping[str, Any] = field(default_factory=dict)
    """The description that `log_model` stored with it."""
    adapter: Mapping[str, Any] | None = None
    """The configuration of an adapter that came without its base."""
    base: "Source | None" = None
    """The model that `adapter` names."""
    tokenizer: "Source | None" = None
    """What the user named in place of the model's own tokenizer."""
    is_named: bool = True
    """False for an object in memory."""

    @property
    def version(self) -> str | None:
        """Changes with the model's files, and not with a release of ours or of transformers."""
        if self.identity is None or (self.revision and not (self.base or self.tokenizer)):
            return self.revision
        return stable_key("files", self.identity)


def resolve(model: ModelName | None, keywords: Mapping[str, Any], cache: Cache) -> Source:
    revision, token, tokenizer = (keywords.get(name) for name in ("revision", "token", "tokenizer"))
    subfolder = "/".join(Path(inner_path(os.fspath(keywords.get("subfolder") or ""), "subfolder")).parts)
    is_named = isinstance(model, str | os.PathLike)
    is_logged = isinstance(model, str) and model.startswith(("models:/", "runs:/"))
    if subfolder and (is_logged or not is_named):
        raise OptionError("subfolder applies to Hub models and to folders. Leave it out.")
    if is_logged:
        source = _logged(registry.look_up(str(model)), token, cache)
    elif isinstance(model, str | os.PathLike):
        source = _named(model, revision, token, cache, subfolder)
    else:
        source = _in_memory(model, tokenizer is not None, cache)
    if revision is not None and (is_logged or source.revision is None):
        raise OptionError(f"revision applies to Hub models, and {source.name} is not one. Leave it out.")
    if source.adapter is not None:
        base = _base_of(source, source.adapter, token, cache)
        source = replace(source, base=base, identity=[source.identity, base.identity], on_hub=False)
        source = replace(source, complete=source.complete and base.complete)
    if tokenizer is not None:
        given = _tokenizer(tokenizer, token, cache)
        source = replace(source, tokenizer=given, identity=[source.identity, "tokenizer", given.identity], on_hub=False)
    return source


def _named(
    name: _Path, revision: str | None, token: hub.Token, cache: Cache, subfolder: str = "", with_weights: bool = True
) -> Source:
    if str(name) and as_path(name).is_dir():
        if not (folder := as_path(name) / subfolder).is_dir():
            raise ModelError(f"{name} has no folder {subfolder!r}. Check subfolder.")
        return _folder(folder.resolve())
    if isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        return _hub(hub.Repository(name, subfolder, token, cache), revision, with_weights)
    raise ModelError(f"{str(name)!r} is neither a folder on the driver nor a Hub name such as 'org/model'.")


def _folder(folder: Path) -> Source:
    if sealed := manifest.contents(folder):  # Each load of a saved model unpacks it to a new place.
        return Source(str(folder), None, sealed, lambda: folder, label="saved")
    files = sorted(file for pattern in ("*", "[0-9]_*/*") for file in folder.glob(pattern) if file.is_file())
    adapter = _lone_adapter([file.name for file in folder.iterdir()], lambda: folder)
    return Source(str(folder), None, list(map(stamp, files)), lambda: folder, adapter=adapter)


def _hub(repository: hub.Repository, revision: str | None, with_weights: bool = True) -> Source:
    commit = repository.pin(revision)
    files = repository.wanted_files(commit)
    fetch = partial(repository.download, commit, files, with_weights)
    name = "/".join(filter(None, [repository.name, repository.subfolder]))
    # What another program left in the Hub's cache may be only a part, and must not stand for the commit.
    present = None if files else sorted(file.name for file in fetch().iterdir())
    adapter = _lone_adapter(files or present or [], partial(repository.download, commit, [adapters.CONFIG_FILE], False))
    on_hub = not repository.subfolder
    return Source(name, commit, [name, commit, present], fetch, on_hub=on_hub, complete=bool(files), adapter=adapter)


def _logged(logged: registry.Logged, token: hub.Token, cache: Cache) -> Source:
    if logged.hub:
        name, revision = logged.hub
        return replace(_hub(hub.Repository(name, "", token, cache), revision), settings=logged.settings)
    fetch = partial(Store.of_node().get, key_of("mlflow", logged.uuid), logged.download)
    return Source(logged.uri, logged.version, logged.uuid, fetch, settings=logged.settings, saved_job=logged.saved_job)


def _in_memory(model: Any, is_given_tokenizer: bool, cache: Cache) -> Source:
    if not hasattr(model, "save_pretrained"):
        raise OptionError(
            f"model must be a Hub name, a folder, an MLflow URI, a pipeline or a model, not {type(model)}."
        )
    if not (is_given_tokenizer or in_memory.is_whole(model)):
        raise OptionError("A model in memory needs its tokenizer. Pass tokenizer=, or a whole pipeline.")
    entry = in_memory.save(model, cache)
    return Source(entry.key, None, entry.key, entry.local, is_named=False, settings=pipeline_settings(model))


def _lone_adapter(files: Collection[str], fetch: Callable[[], Path]) -> Mapping[str, Any] | None:
    if adapters.CONFIG_FILE not in files or any(file in files for file in hub.WEIGHT_FILES):
        return None
    file = fetch() / adapters.CONFIG_FILE
    if not isinstance(config := read_json(file), dict):
        raise ModelError(f"{file} is not a JSON object. Save the adapter again.")
    return config


def _base_of(source: Source, adapter: Mapping[str, Any], token: hub.Token, cache: Cache) -> Source:
    name = adapter.get("base_model_name_or_path")
    fix = f"Set base_model_name_or_path in its {adapters.CONFIG_FILE}, or save the base into the same folder."
    if not name or not isinstance(name, str):
        raise ModelError(f"{source.name} is an adapter that names no base model. {fix}")
    # The path was relative to wherever the training ran. Base and adapter have often been moved together since.
    nearby = [Path(source.name, name), Path(source.name).parent / name] if source.revision is None else []
    found = next((folder for folder in [as_path(name), *nearby] if (folder / "config.json").is_file()), name)
    try:
        base = _named(found, adapter.get("revision"), token, cache)
    except ModelError as error:
        raise ModelError(f"{source.name} is an adapter whose base model is out of reach. {fix} {error}") from error
    if base.adapter is not None:
        raise ModelError(f"{source.name} is an adapter whose base, {name}, is only an adapter too. {fix}")
    return base


def _tokenizer(tokenizer: Any, token: hub.Token, cache: Cache) -> Source:
    if isinstance(tokenizer, str | os.PathLike):
        return _named(tokenizer, None, token, cache, with_weights=False)
    if not hasattr(tokenizer, "save_pretrained"):
        raise OptionError(f"tokenizer must be a Hub name, a folder or a transformers tokenizer, not {type(tokenizer)}.")
    entry = in_memory.save_tokenizer(tokenizer, cache)
    return Source(type(tokenizer).__name__, None, entry.key, entry.local, is_named=False)
