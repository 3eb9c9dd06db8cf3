"""The package as users get it: from a wheel or a git URL, outside the checkout, running the README's code."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def call(*command, **keywords):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_a_wheel_and_a_git_url_install_the_same_package_and_it_runs_the_readme(tmp_path, hub):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "sparkinfer", source / "sparkinfer", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for step in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        call("git", *step.split(), cwd=source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    call(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    call(*pip, "install", "--no-deps", "--no-compile", "--target", tmp_path / "site", f"git+file://{source}")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packaged = {name: wheel.read(name) for name in wheel.namelist() if name.startswith("sparkinfer/")}
    for root in (source, tmp_path / "site"):
        files = (file for file in (root / "sparkinfer").rglob("*") if file.is_file())
        assert {str(file.relative_to(root)): file.read_bytes() for file in files} == packaged

    program = "\n".join(re.findall("```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S))
    for name in re.findall(r'_udf\("(.+?)"', program):
        program = program.replace(name, str(hub(name)))
    environment = {k: v for k, v in os.environ.items() if k != "PYSPARK_PYTHON"} | {
        "PYTHONPATH": str(tmp_path / "site")
    }
    printed = call(
        sys.executable,
        "-c",
        f"{program}\nimport sparkinfer; print(sparkinfer.__file__)",
        cwd=tmp_path,
        env=environment,
    )
    assert "Wojciechowski a visité Ouagadougou." in printed
    assert "{Ouagadougou, LOC" in printed
    assert str(tmp_path / "site" / "sparkinfer") in printed
