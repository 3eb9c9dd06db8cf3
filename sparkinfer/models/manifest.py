"""The list of a folder's files and their checksums. It is written last, and so marks the folder as whole."""

import json
import shutil
import zlib
from pathlib import Path

from sparkinfer.deletion import names_in
from sparkinfer.errors import ModelError

MANIFEST = "sparkinfer-manifest.json"


def seal(folder: Path) -> None:
    files = sorted(file for file in folder.rglob("*") if file.is_file() and file.name != MANIFEST)
    _write(folder, {file.relative_to(folder).as_posix(): checksum(file) for file in files})


def is_whole(folder: Path, trust_sizes: bool = False) -> bool:
    """Reads only the files that were touched since they were sealed; with `trust_sizes`, none."""
    try:
        return all(_is_unchanged(folder / name, entry, trust_sizes) for name, entry in _read(folder).items())
    except (OSError, ValueError):
        return False


def own_files(folder: Path) -> list[str] | None:
    """The listed files that are still there, and are not links. None without a manifest of ours."""
    try:
        listed = _read(folder)
    except (OSError, ValueError):
        return None
    return [name for name in names_in(folder) if name in listed and not (folder / name).is_symlink()]


def changed_files(folder: Path) -> list[str]:
    """Those of a sealed folder's own files that someone has edited since."""
    listed = _read(folder)
    return [name for name in own_files(folder) or () if not _is_unchanged(folder / name, listed[name])]


def contents(folder: Path) -> dict[str, list[int]] | None:
    """Each file's size and checksum, if the folder is sealed and holds just what it held then."""
    if not is_whole(folder):
        return None
    listed = {name: [size, crc] for name, (size, _, crc) in _read(folder).items()}
    return (
        listed
        if all(file.name in listed or file.name == MANIFEST for file in folder.glob("*.*") if file.is_file())
        else None
    )


def copy_sealed(source: Path, target: Path) -> None:
    """Copies by plain sequential writes, which every filesystem has, and checks what arrived."""
    listed = _read(source)
    for name, (_, _, crc) in listed.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)
        if checksum(target / name) != crc:
            raise ModelError(f"{source / name} is damaged. Delete {source}, and it will be prepared again.")
    _write(target, {name: crc for name, (_, _, crc) in listed.items()})


def checksum(file: Path) -> int:
    crc = 0
    with file.open("rb") as opened:
        while block := opened.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def _is_unchanged(file: Path, entry: list[int], trust_sizes: bool = False) -> bool:
    (size, modified, crc), status = entry, file.stat()
    return status.st_size == size and (trust_sizes or status.st_mtime_ns == modified or checksum(file) == crc)


def _read(folder: Path) -> dict[str, list[int]]:
    listed: dict[str, list[int]] = json.loads((folder / MANIFEST).read_bytes())
    if not isinstance(listed, dict) or not all(
        isinstance(entry, list) and len(entry) == 3 for entry in listed.values()
    ):
        raise ModelError(f"{folder / MANIFEST} is not a list of files.")
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in listed):
        raise ModelError(f"{folder / MANIFEST} names a file outside its folder.")
    return listed


def _write(folder: Path, checksums: dict[str, int]) -> None:
    listed = {n: [(s := (folder / n).stat()).st_size, s.st_mtime_ns, crc] for n, crc in checksums.items()}
    (folder / MANIFEST).write_text(json.dumps(listed), encoding="utf-8")
