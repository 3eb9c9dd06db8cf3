import json
from typing import NamedTuple

import pytest

from sparkinfer.cli.main import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def refusal(self):
        assert self.status != 0
        assert self.err.startswith("Error: ") and self.err.count("\n") == 1, self.err
        return self.err


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr("sparkinfer.cli.inference._SECONDS_BETWEEN_LOG_LINES", 3600)  # However busy the machine is.

    def run(*arguments):
        capsys.readouterr()
        return Ran(main(list(map(str, arguments))), *capsys.readouterr())

    return run


@pytest.fixture
def marian(translator):
    """Its workers start fastest, since they need no torch."""
    return translator("marian")


@pytest.fixture
def translate(spark, command, marian):
    return lambda *arguments: command("translate", *arguments, "--model", marian)


@pytest.fixture
def viewfs(spark, tmp_path):
    """A filesystem of Hadoop's that is not `file:`, and is the default. Its /p and /alias are both `tmp_path`."""
    from sparkinfer.cli.spark_session import session  # `pytest -m gpu` loads this file, and runs without pyspark.

    settings = {"fs.defaultFS": "viewfs://nn", "fs.viewfs.impl.disable.cache": "true"}
    settings |= {f"fs.viewfs.mounttable.nn.link./{mount}": tmp_path.as_uri() for mount in ("p", "alias")}
    with session(None, settings, tables=False):
        yield
