"""The stand-ins are evidence only if they catch the mistakes that hardware punishes."""

import os
import subprocess
import sys

import numpy as np
import pytest

from sparkinfer.backends.tensorrt import cuda, native
from sparkinfer.backends.tensorrt.engine import Engine
from sparkinfer.errors import EngineError
from tests.tensorrt import double
from tests.tensorrt.graphs import WIDE, batch, encoder, engine_file


@pytest.fixture
def path(simulated, tmp_path):
    return engine_file(encoder(tmp_path), WIDE)


def test_a_missing_wait_gives_wrong_data(path, monkeypatch):
    monkeypatch.setattr(cuda.Event, "wait", lambda event: None)
    engine = Engine(path, 0)
    assert np.isnan(engine.start(batch(2, 4))()["logits"]).all()


def test_an_unaligned_address_is_refused(path, monkeypatch):
    monkeypatch.setattr(native, "_ALIGNMENT", 8)
    with pytest.raises(EngineError, match="aligned to 256"):
        Engine(path, 0).start(batch(2, 4))


@pytest.mark.parametrize(("size", "free_early"), [(257, False), (256, True)])
def test_an_overrun_or_a_use_after_free_is_caught(size, free_early):
    with pytest.raises(AssertionError, match="outside any live DeviceMemory"), double.installed():
        gpu = cuda.Gpu(0)
        stream, device, host = cuda.Stream(gpu), cuda.DeviceBuffer(gpu, 256), cuda.PinnedBuffer(gpu, 512)
        stream.upload(device.address, host.address, size)
        if free_early:
            device.close()
        stream.wait()


def test_a_leak_is_caught():
    with pytest.raises(AssertionError, match="never freed"), double.installed():
        cuda.DeviceBuffer(cuda.Gpu(0), 256)


def test_another_process_gets_the_stand_ins_from_the_folder_beside_torch(tmp_path):
    script = """
import pathlib, sys, torch
from sparkinfer.backends.tensorrt.engine import Engine
from tests.tensorrt.graphs import WIDE, assert_encodes, batch, encoder, engine_file
engine = Engine(engine_file(encoder(pathlib.Path(sys.argv[1])), WIDE), 1)
assert_encodes(engine.start(batch(11, 5))(), batch(11, 5))
"""
    search_path = os.pathsep.join(map(str, [double.FOLDER, double.FOLDER.parents[2]]))
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path],
        env={**os.environ, "PYTHONPATH": search_path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "Exception ignored" not in result.stderr
