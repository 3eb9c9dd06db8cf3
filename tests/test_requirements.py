"""A logged model and an install on Databricks go without our metadata, so each repeats what setup.cfg requires."""

import re
from configparser import ConfigParser
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from sparkinfer import mlflow
from sparkinfer.backends.registry import BACKENDS

ROOT = Path(__file__).parents[1]
IN_ML_RUNTIMES = {
    *("click", "filelock", "huggingface-hub", "numpy", "packaging", "pandas", "protobuf", "pyarrow", "pyspark"),
    *("psutil", "regex", "safetensors", "sentencepiece", "tokenizers", "torch", "transformers"),
}


def requirements(section, key):
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return {Requirement(line).name: line for line in setup[section][key].splitlines() if line}


def declared(section, key):
    return set(requirements(section, key))


def test_a_logged_model_requires_what_the_package_does_but_for_the_commands_parser():
    assert set(mlflow._REQUIREMENTS) == declared("options", "install_requires") - {"click"}


def test_a_logged_model_requires_the_extras_of_its_backend_and_its_medium():
    for name in ("onnx", "tensorrt"):
        assert set(BACKENDS[name].requirements) == declared("options.extras_require", name)
    by_medium = {package for packages in mlflow._BY_MEDIUM.values() for package in packages}
    assert by_medium == declared("options.extras_require", "media")


@pytest.mark.parametrize(
    "file",
    [ROOT / "docs/databricks.md", ROOT / "conf/databricks-init.sh", *sorted(ROOT.glob("notebooks/*.py"))],
    ids=lambda file: file.name,
)
def test_an_install_on_databricks_brings_what_the_runtime_may_lack(file):
    commands = " ".join(re.findall("pip install .*", file.read_text().replace("\\\n", ""))).replace('"', "")
    needed = {line for name, line in requirements("options", "install_requires").items() if name not in IN_ML_RUNTIMES}
    assert needed <= set(commands.split())
