"""Gets prepared files, and this package, to executors that cannot read the driver's disk."""

import os
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

from pyspark.sql import SparkSession, functions

from sparkinfer.errors import ModelError
from sparkinfer.models.cache import Entry, Store, key_of, stamp
from sparkinfer.models.filesystem import is_databricks_mount, is_networked
from sparkinfer.models.manifest import MANIFEST, is_whole
from sparkinfer.spark.session import is_connect, is_local

PACKAGE = Path(__file__).parents[1]

_sent: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()


def send(session: SparkSession, files: Mapping[str, Entry]) -> None:
    """On the driver. Each file goes once to an application, and Spark takes it once to each executor."""
    connect = is_connect(session)
    if connect:
        add_code, add_file = (partial(session.addArtifacts, **{kind: True}) for kind in ("pyfile", "file"))
    else:
        add_code, add_file = partial(session.sparkContext.addPyFile), partial(session.sparkContext.addFile)
    sent = _sent.setdefault(session if connect else session.sparkContext, set())
    if "package" not in sent:
        # There are no sources when this package was itself imported from an archive that Spark distributes.
        if sources := sorted(PACKAGE.rglob("*.py")):
            add_code(_archive(key_of("sparkinfer", list(map(stamp, sources))), PACKAGE.parent, sources))
        sent.add("package")
    if is_local(session) and not connect:
        return
    for entry in files.values():
        if entry.key not in sent and not _executors_see(session, entry.path):
            folder = entry.local()
            add_file(_archive(entry.key, folder, sorted(file for file in folder.rglob("*") if file.is_file())))
        sent.add(entry.key)


def receive(entry: Entry) -> Entry:
    """On a worker: the entry on this node's own disk."""
    node = Store.of_node()
    if found := node.find(entry.key):
        return Entry(entry.key, found)
    if entry.shared and is_whole(entry.path, trust_sizes=True):
        return Entry(entry.key, entry.local())
    if not entry.shared and is_whole(entry.path):
        return entry
    return Entry(entry.key, node.get(entry.key, partial(_unpack, entry)))


def _executors_see(session: SparkSession, folder: Path) -> bool:
    """A disk of the driver's own is never trusted: the executor that we ask might share its machine."""
    if is_databricks_mount(folder):
        return True
    if not is_networked(folder):
        return False
    marker = str(folder / MANIFEST)
    exists = functions.udf(lambda: os.access(marker, os.R_OK), "boolean")
    return all(row[0] for row in session.range(0, 8, 1, 8).select(exists()).collect())


def _archive(key: str, root: Path, files: list[Path]) -> str:
    """Named by its content, and kept in the node's cache, since Spark reads it again for each new executor."""

    def write(folder: Path) -> None:
        with zipfile.ZipFile(folder / f"{key}.zip", "w", strict_timestamps=False) as archive:
            for file in files:
                archive.write(file, file.relative_to(root))

    return str(Store.of_node().get(f"{key}-archive", write) / f"{key}.zip")


def _unpack(entry: Entry, target: Path) -> None:
    from pyspark import SparkFiles

    try:
        # zipfile checks each file's checksum, and keeps every name inside the target.
        with zipfile.ZipFile(SparkFiles.get(f"{entry.key}.zip")) as archive:
            archive.extractall(target, [name for name in archive.namelist() if name != MANIFEST])
    except (FileNotFoundError, zipfile.BadZipFile) as error:
        raise ModelError(
            f"This executor finds no whole copy of {entry.path}: it was deleted or damaged after the UDF was made. "
            "Call the factory again, which prepares it anew."
        ) from error
