"""A path on one of Hadoop's filesystems, used like a `Path`. It goes through the driver's JVM and its credentials."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Self

from pyspark.sql import SparkSession


@dataclass(frozen=True)
class HadoopPath:
    filesystem: Any
    java_path: Any
    _java_class: Any
    _status: Any = field(default=None, compare=False)
    """From the listing that gave this path. It saves an object store a request for each file."""

    @classmethod
    def of(cls, spark: SparkSession, uri: str) -> Self:
        """With the authority that the filesystem's configuration implies, and without `..` or doubled slashes."""
        java_class = spark._jvm.org.apache.hadoop.fs.Path  # type: ignore[union-attr]
        filesystem = java_class(uri).getFileSystem(spark._jsparkSession.sessionState().newHadoopConf())
        return cls(filesystem, filesystem.makeQualified(java_class(uri)), java_class)

    def __str__(self) -> str:
        return str(self.java_path.toString())

    def __truediv__(self, name: str) -> Self:
        return self._at(self._java_class(f"{self}/{name}"))

    @property
    def name(self) -> str:
        return str(self.java_path.getName())

    @property
    def parent(self) -> Self:
        return self._at(self.java_path.getParent() or self.java_path)

    def exists(self) -> bool:
        return bool(self.filesystem.exists(self.java_path))

    def is_dir(self) -> bool:
        return bool(self._status.isDirectory() if self._status else self.filesystem.isDirectory(self.java_path))

    def is_symlink(self) -> bool:
        return bool(self._status and self._status.isSymlink())

    def size(self) -> int:
        return int(self.filesystem.getFileStatus(self.java_path).getLen())

    def read_bytes(self) -> bytes:
        with closing(self.filesystem.open(self.java_path)) as stream:
            return bytes(stream.readAllBytes())

    def iterdir(self) -> Iterator[Self]:
        return (self._at(status.getPath(), status) for status in self.filesystem.listStatus(self.java_path))

    def matches(self) -> list[Self]:
        """What this path names as a glob, hidden or not."""
        return [self._at(status.getPath(), status) for status in self.filesystem.globStatus(self.java_path) or ()]

    def mkdir(self, *, parents: bool, exist_ok: bool) -> None:
        self.filesystem.mkdirs(self.java_path)

    def touch(self) -> None:
        self.filesystem.createNewFile(self.java_path)

    def target(self) -> str:
        """The URI behind any mounts and links, which may be on another filesystem."""
        if self.exists():
            return str(self.filesystem.resolvePath(self.java_path).toString())
        return f"{self.parent.target().rstrip('/')}/{self.name}" if self.name else str(self)

    def _at(self, java_path: Any, status: Any = None) -> Self:
        return type(self)(self.filesystem, java_path, self._java_class, status)
