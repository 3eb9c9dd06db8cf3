"""The one rule for deleting: we remove only what we can prove that we wrote, and only once its replacement is whole.

No other module deletes, renames or overwrites. A caller proves which files are its own, by the manifest or the names
that it gave them, and lists them one by one. A folder goes only once it is empty, and no link is followed, so
whatever is not on the list survives.
"""

import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, Protocol, Self, TypeVar

from sparkinfer.errors import OptionError, SparkInferError


class AnyPath(Protocol):
    """A `Path`, or a path of Hadoop's with the attributes `filesystem` and `java_path`."""

    @property
    def name(self) -> str: ...
    @property
    def parent(self) -> Self: ...
    def __truediv__(self, name: str, /) -> Self: ...
    def exists(self) -> bool: ...
    def is_dir(self) -> bool: ...
    def is_symlink(self) -> bool: ...
    def iterdir(self) -> Iterator[Self]: ...
    def mkdir(self, *, parents: bool, exist_ok: bool) -> None: ...


Folder = TypeVar("Folder", bound=AnyPath)


def names_in(folder: AnyPath) -> list[str]:
    """Every file, link and empty folder below `folder`, hidden or not, relative to it."""
    names = []
    for path in folder.iterdir() if folder.is_dir() else ():
        inner = [] if path.is_symlink() else names_in(path)
        names += [f"{path.name}/{name}" for name in inner] or [path.name]
    return sorted(names)


def is_scratch(name: str) -> bool:
    """Whether this is in the working folder of `replacing`, which a killed process leaves behind."""
    return bool(re.match(r"_sparkinfer-[0-9a-f]{32}(/|$)", name))


def remove(folder: AnyPath, ours: Iterable[str]) -> None:
    """Removes the files that `ours` names, in order, and then the subfolders that this has emptied."""
    parents: set[PurePosixPath] = set()
    for name in ours:
        _delete(folder / name)
        parents.update(PurePosixPath(name).parents[:-1])
    for parent in sorted(parents, reverse=True):
        _delete(folder / str(parent))


def discard(folder: AnyPath) -> None:
    """Removes a working folder that the caller has just made, under a name that no one else knows."""
    remove(folder, names_in(folder))
    _delete(folder)


@contextmanager
def replacing(folder: Folder, ours: Collection[str] = ()) -> Iterator[Folder]:
    """Gives an empty folder to fill. Once it is whole, its files take the place of the files `ours` in `folder`.

    If anything fails, `folder` is left as it was. The work is done inside it, under a name that readers of Parquet
    pass over, because only there is a rename sure to stay on one filesystem.
    """
    scratch = folder / f"_sparkinfer-{uuid.uuid4().hex}"
    new, old = scratch / "new", scratch / "old"
    new.mkdir(parents=True, exist_ok=True)
    moved: list[tuple[Folder, Folder]] = []
    try:
        yield new
        # A folder that has come to stand under a file's name holds nothing of ours.
        written, replaced = names_in(new), {name for name in ours if not names_in(folder / name)}
        for name in written:
            if name not in replaced and _is_taken(folder, name):
                raise OptionError(
                    f"{folder / name} is in the way, and sparkinfer did not write it. Move it, or write somewhere else."
                )
        # In this order Spark's _SUCCESS leaves before the old parts, and arrives after the new ones.
        moves = [(folder / name, old / name) for name in sorted(replaced) if (folder / name).exists()]
        for source, target in [*moves, *((new / name, folder / name) for name in reversed(written))]:
            move(source, target)
            moved.append((source, target))
    except BaseException:
        for source, target in reversed(moved):
            move(target, source)
        discard(scratch)
        raise
    discard(scratch)
    remove(folder, replaced.difference(written))


def replace_table(frame: Any, table: str) -> None:
    """Overwrites a table that the caller has proved its own, from a whole copy of the DataFrame's rows.

    Renaming the copy would save a write, but would lose the table's grants and history.
    """
    spark = frame.sparkSession
    copy = re.sub("`?$", rf"_sparkinfer_{uuid.uuid4().hex[:12]}\g<0>", table, count=1)
    frame.write.saveAsTable(copy)
    try:
        spark.table(copy).write.saveAsTable(table, mode="overwrite")
    except Exception as error:
        raise SparkInferError(f"Spark could not replace the table {table}. Its new rows are all in {copy}.") from error
    spark.sql(f"DROP TABLE {copy}")


def move(source: Any, target: Any) -> None:
    """Moves one of our own files to a name that is free. Where there are no renames, as on DBFS, it is copied."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, Path):
        try:
            shutil.move(source, target, shutil.copyfile)
        except OSError:
            _delete(target)  # A part of a copy.
            raise
    elif not source.filesystem.rename(source.java_path, target.java_path):
        raise OSError(f"Cannot move {source} to {target}. Check the folder's permissions.")


def can_rename(folder: Path) -> bool:
    """Tries it in an empty temporary folder."""
    try:
        (folder / "before").touch(exist_ok=False)
        (folder / "before").replace(folder / "after")
    except OSError:
        return False
    return True


def _is_taken(folder: AnyPath, name: str) -> bool:
    """A link on the way counts, since writing through it would change another folder."""
    steps = [name, *map(str, PurePosixPath(name).parents[:-1])]
    return (folder / name).exists() or any((folder / step).is_symlink() for step in steps)


def _delete(path: Any) -> None:
    """One file, link or empty folder."""
    if not isinstance(path, Path):
        if path.exists() and not (path.is_dir() and any(path.iterdir())):
            path.filesystem.delete(path.java_path, False)
    elif path.is_dir() and not path.is_symlink():
        with suppress(OSError):  # It holds something else.
            path.rmdir()
    else:
        path.unlink(missing_ok=True)
