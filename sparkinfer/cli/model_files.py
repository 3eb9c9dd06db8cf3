"""The folders and files that are made ahead of a run."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from sparkinfer import deletion
from sparkinfer.engines import install
from sparkinfer.models import manifest
from sparkinfer.models.cache import Cache
from sparkinfer.models.filesystem import as_path, contains, node_folder
from sparkinfer.models.prepared import prepare
from sparkinfer.models.source import resolve
from sparkinfer.tasks.catalogue import BY_NAME, task_for


def write_folder(model: str, folder: str, task: str | None, overwrite: bool, options: dict[str, Any]) -> None:
    target = as_path(folder).resolve()
    earlier = _earlier_files(target, model, overwrite)
    cache = Cache(options.get("cache_dir"))
    source = resolve(model, options, cache)
    output = (BY_NAME[task] if task else task_for(source)).output
    prepared = prepare(source, output, None, options["trust_remote_code"], cache).local()
    if contains(target, prepared):
        raise click.ClickException(f"{target} is, or holds, the model's copy in the cache. Write somewhere else.")
    with deletion.replacing(target, earlier) as new:
        manifest.copy_sealed(prepared, new)
    click.echo(f"Wrote {target}. Copy it to the cluster, and pass it as the model.")


def write_file(
    make: Callable[..., Path], suffixes: Sequence[str], model: str, file: str, overwrite: bool, options: dict[str, Any]
) -> None:
    """`suffixes` are those of the kind of file that `make` writes, the usual one first."""
    target = as_path(file)
    if target.is_dir():
        raise click.ClickException(f"{target} is a folder. Name the file to write.")
    if target.exists():
        _check_replaceable(target, model, overwrite)
    with tempfile.TemporaryDirectory(dir=node_folder()) as scratch:
        made = make(model, Path(scratch, f"model{suffixes[0]}"), **options)
        written = install(made, target, replace_target=overwrite and target.resolve().suffix.lower() in suffixes)
    click.echo(f"Wrote {', '.join(map(str, written))}.")


def _earlier_files(target: Path, model: str, overwrite: bool) -> list[str]:
    """What an earlier `prepare` wrote in the folder. Files that the user has added are not among them."""
    names = deletion.names_in(target)
    scratch = list(filter(deletion.is_scratch, names))
    if names == scratch and not target.is_file():
        return scratch
    if (listed := manifest.own_files(target)) is None:
        raise click.ClickException(f"{target} exists, and is not a prepared model. Name a new folder.")
    _check_replaceable(target, model, overwrite)
    if changed := manifest.changed_files(target):
        raise click.ClickException(
            f"{target / changed[0]} has changed since it was prepared. Move it away, or name a new folder."
        )
    return [*listed, manifest.MANIFEST, *scratch]


def _check_replaceable(target: Path, model: str, overwrite: bool) -> None:
    if as_path(model).exists() and contains(target, as_path(model)):
        raise click.ClickException(f"{target} is, or holds, the model. Write somewhere else.")
    if not overwrite:
        raise click.ClickException(f"{target} exists. Write somewhere else, or pass --overwrite to replace it.")
