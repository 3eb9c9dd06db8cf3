"""The folders that are prepared once and kept.

An entry is `<root>/<key>/<attempt>/`. Each writer fills an attempt of its own and writes the manifest last,
so a reader never takes a half-written entry, even where there are no locks or renames.
"""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from sparkinfer import deletion
from sparkinfer.errors import ModelError, OptionError
from sparkinfer.models.filesystem import as_path, is_local_disk, node_folder
from sparkinfer.models.manifest import MANIFEST, copy_sealed, is_whole, own_files, seal

LAYOUT = 6
"""Part of every entry's key. Raise it when what is prepared changes."""

_KEY = re.compile(r".*-[0-9a-f]{16}(-archive)?")
_ATTEMPT = re.compile("[0-9a-f]{12}")
_IN_NODE_FOLDER = re.compile(r"tmp[a-z0-9_]{8}(/|$)|downloads/(\.locks/)?models--")
"""The temporary folders of killed processes, and the Hub's downloads for a cache on a shared filesystem."""

Writer = Callable[[Path], None]


def key_of(label: str, *identity: object) -> str:
    return _key(label, [LAYOUT, *identity])


def stable_key(label: str, *identity: object) -> str:
    """The same in every release: checkpoints hold such keys, and offline runs find Hub commits by them."""
    return _key(label, [1, *identity])


def _key(label: str, identity: list[object]) -> str:
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return f"{label}-{digest[:16]}"


@dataclass(frozen=True)
class Entry:
    key: str
    path: Path
    shared: bool = False
    """Whether `path` is on a filesystem that is only to be copied from."""

    def local(self) -> Path:
        """The files on this node's own disk."""
        return Store.of_node().get(self.key, partial(copy_sealed, self.path)) if self.shared else self.path


class Listed(NamedTuple):
    path: Path
    size: int
    used: datetime


@dataclass(frozen=True)
class Store:
    root: Path
    is_node_folder: bool = False

    @classmethod
    def of_node(cls) -> "Store":
        return cls(node_folder(), is_node_folder=True)

    def find(self, key: str) -> Path | None:
        for manifest in sorted((self.root / key).glob(f"*/{MANIFEST}")):
            if is_whole(manifest.parent):
                with suppress(OSError):
                    os.utime(self.root / key)  # For pruning by last use.
                return manifest.parent
        return None

    def get(self, key: str, write: Writer) -> Path:
        """The entry, written once however many processes ask together. Needs a disk with locks."""
        if found := self.find(key):
            return found
        with FileLock(self.root / f"{key}.lock"):
            if found := self.find(key):
                return found
            damaged = self.own_files(key)
            folder = self.add(key, write)
            with suppress(OSError):  # In a cache that people share, they may be someone else's.
                deletion.remove(self.root, damaged)
            return folder

    def add(self, key: str, write: Writer) -> Path:
        folder = self.root / key / uuid.uuid4().hex[:12]
        try:
            folder.mkdir(parents=True)
            write(folder)
            if not (folder / MANIFEST).exists():
                seal(folder)
        except BaseException as error:
            with suppress(OSError):
                deletion.discard(folder)
            if "No space left" in str(error) or "Disk quota" in str(error):
                raise ModelError(
                    f"The disk of {self.root} is full. Run `sparkinfer cache prune`, or choose another disk with "
                    "cache_dir and SPARKINFER_LOCAL_DIR."
                ) from error
            raise
        return folder

    def entries(self) -> Iterator[Listed]:
        for folder in sorted(self.root.glob("*")):
            if names := self.own_files(folder.name):
                size = sum((self.root / name).lstat().st_size for name in names)
                yield Listed(folder, size, datetime.fromtimestamp(folder.stat().st_mtime))

    def own_files(self, key: str) -> list[str]:
        """What we can prove that we wrote under `key`, relative to the root. Anything else may be the user's."""
        entry = self.root / key
        if entry.is_symlink() or not entry.is_dir():
            return []
        is_key = bool(_KEY.fullmatch(key))
        if self.is_node_folder and not is_key:
            names = [f"{key}/{name}" for name in deletion.names_in(entry)]
            if ours := [name for name in names if _IN_NODE_FOLDER.match(name) or deletion.is_scratch(name)]:
                return ours
        attempts = [path for path in entry.glob("*") if _ATTEMPT.fullmatch(path.name)]
        return [
            f"{key}/{attempt.name}/{name}"
            for attempt in attempts
            if attempt.is_dir() and not attempt.is_symlink()
            for name in _files_of_attempt(attempt, is_key)
        ]


def _files_of_attempt(folder: Path, is_under_key: bool) -> list[str]:
    present, listed = deletion.names_in(folder), own_files(folder)
    if listed is None:  # Its writer was killed, so the proof is the two names that we gave its folders.
        return present if is_under_key else []
    # The manifest goes last, and stays beside a file of the user's, which could otherwise pass for a killed writer's.
    return [*listed, MANIFEST] if len(present) == len(listed) + 1 else listed


class Cache:
    """The user's cache, which may be on a filesystem that the cluster shares."""

    def __init__(self, cache_dir: str | os.PathLike[str] | None) -> None:
        from huggingface_hub import constants

        folder = as_path(cache_dir or os.environ.get("TRANSFORMERS_CACHE") or constants.HF_HUB_CACHE)
        self.store = Store(folder / "sparkinfer")
        try:
            self.store.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise OptionError(f"Cannot use {folder} as the cache ({error.strerror}). Pass another cache_dir.") from None
        self.shared = not is_local_disk(self.store.root)
        self.downloads = node_folder() / "downloads" if self.shared else folder
        """For the Hub's client, which needs locks and symlinks."""

    def get(self, key: str, write: Writer) -> Entry:
        """The entry for `key`, which `write` fills first, on a local disk, if there is none."""
        if not self.shared:
            return Entry(key, self.store.get(key, write))
        found = self.store.find(key)
        if found is None:
            found = self.store.add(key, partial(copy_sealed, Store.of_node().get(key, write)))
        return Entry(key, found, shared=True)


def stamp(file: Path) -> list[object]:
    """Changes whenever the file does."""
    status = file.stat()
    return [str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
