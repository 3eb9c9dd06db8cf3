"""What a folder's filesystem can be trusted with, and the private folder that each node has."""

import fcntl
import mmap
import os
import re
import tempfile
from itertools import islice
from pathlib import Path

import psutil

from sparkinfer import deletion
from sparkinfer.errors import OptionError

_NETWORK = re.compile(r"fuse(?!blk|\.fuse-overlayfs)|nfs|cifs|smb|lustre|gpfs|ceph|gluster|beegfs|afs|9p")


def as_path(name: str | os.PathLike[str]) -> Path:
    """Understands Databricks' `dbfs:/` spelling."""
    text = re.sub("^dbfs:/+", "/dbfs/", re.sub("^(dbfs:/+(?=Volumes/)|file:/+)", "/", os.fspath(name)))
    return Path(text).expanduser().absolute()


def contains(outer: Path, inner: Path) -> bool:
    """Whether `inner` is `outer` or lies in it, through links, bind mounts, and disks that ignore letter case."""
    outer, inner = outer.resolve(), inner.resolve()
    if not outer.exists():
        return inner.is_relative_to(outer)
    return any(path.exists() and path.samefile(outer) for path in (inner, *inner.parents))


def is_databricks_mount(path: Path) -> bool:
    return path.parts[1:2] in (("dbfs",), ("Volumes",)) and "DATABRICKS_RUNTIME_VERSION" in os.environ


def is_networked(path: Path) -> bool:
    return is_databricks_mount(path) or bool(_NETWORK.match(_filesystem_type(path.resolve())))


def can_map(folder: Path) -> bool:
    """Whether the files in this folder can be mapped into memory, and are near enough for that to be wise."""
    try:
        for file in islice((f for f in folder.iterdir() if f.is_file() and f.stat().st_size), 1):
            with file.open("rb") as opened:
                mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ).close()
    except OSError:
        return False
    return not is_networked(folder)


def is_local_disk(folder: Path) -> bool:
    """Whether this is the machine's own disk, with the symlinks, renames, locks and mmap that libraries assume."""
    if is_networked(folder):
        return False
    try:
        with tempfile.TemporaryDirectory(dir=folder) as trial:
            file = Path(trial, "a")
            file.write_bytes(b"a")
            with file.open("rb") as opened:
                fcntl.flock(opened, fcntl.LOCK_SH)
            Path(trial, "link").symlink_to("a")
            return can_map(Path(trial)) and deletion.can_rename(Path(trial))
    except OSError:
        return False


def node_folder() -> Path:
    """For copies of models and for engines. An engine is executable code, so no one else may write here."""
    chosen = os.environ.get("SPARKINFER_LOCAL_DIR")
    if chosen is None and Path("/local_disk0/tmp").is_dir():  # Databricks' large disk.
        chosen = "/local_disk0/tmp"
    folder = Path(chosen or tempfile.gettempdir(), f"sparkinfer-{os.getuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise OptionError(f"Others can write to {folder}. Remove it, or set SPARKINFER_LOCAL_DIR to another folder.")
    return folder


def _filesystem_type(path: Path) -> str:
    """That of the innermost mount that holds the path. Of two at one folder, the later hides the earlier."""
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((types[folder] for folder in (path, *path.parents) if folder in types), "")
