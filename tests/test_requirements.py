"""A logged model carries our code without its metadata, so `sparkinfer.mlflow` repeats what setup.cfg requires."""

from configparser import ConfigParser
from pathlib import Path

from packaging.requirements import Requirement

from sparkinfer import mlflow


def declared(section, key):
    setup = ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg")
    return {Requirement(line).name for line in setup[section][key].splitlines() if line}


def test_a_logged_model_requires_what_the_package_does_but_for_the_commands_parser():
    assert set(mlflow._REQUIREMENTS) == declared("options", "install_requires") - {"click"}


def test_a_logged_model_requires_the_extras_of_its_backend_and_its_medium():
    for backend, packages in mlflow._BY_BACKEND.items():
        assert set(packages) == declared("options.extras_require", backend)
    by_medium = {package for packages in mlflow._BY_MEDIUM.values() for package in packages}
    assert by_medium == declared("options.extras_require", "media")
