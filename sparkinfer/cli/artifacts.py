"""The folders and files that are made ahead of a run."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from sparkinfer.models.cache import Cache
from sparkinfer.models.filesystem import as_path, node_folder
from sparkinfer.models.manifest import MANIFEST, copy_sealed
from sparkinfer.models.prepared import prepare
from sparkinfer.models.source import resolve
from sparkinfer.tasks.catalogue import BY_NAME, task_for


def write_folder(model: str, folder: str, task: str | None, overwrite: bool, options: dict[str, Any]) -> None:
    target = as_path(folder).resolve()
    is_taken = any(target.iterdir()) if target.is_dir() else target.exists()
    if is_taken and not (target / MANIFEST).is_file():
        raise click.ClickException(f"{target} exists, and is not a prepared model. Name a new folder.")
    if is_taken:
        _check_replaceable(target, model, overwrite)
    cache = Cache(options.get("cache_dir"))
    source = resolve(model, options, cache)
    head = (BY_NAME[task] if task else task_for(source.fetch())).head
    prepared = prepare(source, head, None, options["trust_remote_code"], cache).local()
    if is_taken:
        _check_replaceable(target, str(prepared), overwrite)
        shutil.rmtree(target)
    copy_sealed(prepared, target)
    click.echo(f"Wrote {target}. Copy it to the cluster, and pass it as the model.")


def write_file(make: Callable[..., Path], model: str, file: str, overwrite: bool, options: dict[str, Any]) -> None:
    target = as_path(file)
    if target.is_dir():
        raise click.ClickException(f"{target} is a folder. Name the file to write.")
    _check_replaceable(target, model, overwrite)
    # A large model comes with files of weights, whose names are known only once it is made.
    with tempfile.TemporaryDirectory(dir=node_folder()) as scratch:
        make(model, Path(scratch, target.name), **options)
        made = {path: target.with_name(path.name) for path in Path(scratch).iterdir()}
        for destination in made.values():
            _check_replaceable(destination, model, overwrite)
        target.parent.mkdir(parents=True, exist_ok=True)
        for path, destination in made.items():
            shutil.move(path, destination, shutil.copyfile)
    click.echo(f"Wrote {', '.join(map(str, made.values()))}.")


def _check_replaceable(target: Path, model: str, overwrite: bool) -> None:
    if not target.exists():
        return
    if as_path(model).exists() and as_path(model).resolve().is_relative_to(target.resolve()):
        raise click.ClickException(f"{target} is, or holds, the model. Write somewhere else.")
    if not overwrite:
        raise click.ClickException(f"{target} exists. Write somewhere else, or pass --overwrite to replace it.")
