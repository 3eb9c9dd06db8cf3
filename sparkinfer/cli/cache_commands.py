"""Listing and pruning the cache, and this node's copies. The Hub's own folders lie outside both."""

from contextlib import nullcontext
from datetime import datetime, timedelta

import click
from filelock import FileLock, Timeout

from sparkinfer import deletion
from sparkinfer.models.cache import Cache, Listed, Store
from sparkinfer.models.filesystem import node_folder


def show(cache_dir: str | None) -> None:
    for store in _stores(cache_dir):
        entries = sorted(store.entries(), key=lambda entry: entry.used, reverse=True)
        click.echo(f"{store.root}: {_total(entries)}")
        for entry in entries:
            click.echo(f"  {entry.used:%Y-%m-%d %H:%M}  {entry.size / 1e6:>10,.1f} MB  {entry.path.name}")


def prune(cache_dir: str | None, days: int | None) -> None:
    """Removes what has not been used for `days`; with None, everything."""
    removed: list[Listed] = []
    kept: list[Listed] = []
    for store in _stores(cache_dir):
        for entry in store.entries():
            is_old = days is None or entry.used < datetime.now() - timedelta(days)
            (removed if is_old and _remove(store, entry) else kept).append(entry)
    more = f" --all also removes what was used in the last {days} days." if kept and days is not None else ""
    click.echo(f"Freed {_total(removed)}. Kept {_total(kept)}.{more}")


def _stores(cache_dir: str | None) -> list[Store]:
    stores = [Cache(cache_dir).store, Store.of_node()]
    # A model that MLflow loads has the node's folder as its cache_dir.
    of_mlflow = Store(node_folder() / "sparkinfer")
    if of_mlflow.root.is_dir() and of_mlflow not in stores:
        stores.append(of_mlflow)
    return stores


def _remove(store: Store, entry: Listed) -> bool:
    """Leaves an entry that another process is writing."""
    lock = entry.path.with_name(f"{entry.path.name}.lock")
    try:
        with FileLock(lock, timeout=0) if lock.exists() else nullcontext():
            deletion.remove(store.root, store.own_files(entry.path.name))
    except Timeout:
        return False
    click.echo(f"Removed {entry.path}")
    return True


def _total(entries: list[Listed]) -> str:
    count = "1 entry" if len(entries) == 1 else f"{len(entries)} entries"
    return f"{sum(entry.size for entry in entries) / 1e6:,.1f} MB in {count}"
