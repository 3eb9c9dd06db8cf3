"""A machine that is borrowed for its GPU has no Spark."""

import re
import subprocess
import sys

COLLECT = """
import sys, pytest
sys.modules.update(pyspark=None, mlflow=None)
sys.exit(pytest.main(["-m", "gpu", "--collect-only", "-qq", "-p", "no:cacheprovider"]))
"""


def test_the_gpu_tests_and_the_benchmark_import_without_pyspark(pytestconfig):
    root = pytestconfig.rootpath
    done = subprocess.run([sys.executable, "-c", COLLECT], cwd=root, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
    collected = {root / line.split(":")[0] for line in done.stdout.splitlines()}
    marked = {file for file in root.glob("tests/**/test_*.py") if re.search(rb"mark\.gpu", file.read_bytes())}
    assert marked
    assert marked <= collected, "Name a module test_gpu*.py for `-m gpu` to find it."
