"""What only the stand-ins can show: faults, waits, and what is allocated. Each test also checks for leaks."""

import json
import sys
from types import SimpleNamespace

import pytest

from sparkinfer.backends.tensorrt import library, staging
from sparkinfer.backends.tensorrt.builder import build
from sparkinfer.backends.tensorrt.engine import Engine
from sparkinfer.errors import DeviceError, EngineError
from tests.tensorrt.graphs import assert_encodes, batch, encoder, engine_file, profile, save

LARGE = profile((1, 1), (8, 64), (128, 512))


@pytest.fixture
def machine(simulated):
    return simulated.machine


@pytest.fixture
def path(machine, tmp_path):
    return engine_file(encoder(tmp_path), LARGE)


def waits(machine):
    return machine.calls["cudaEventSynchronize"] + machine.calls["cudaStreamSynchronize"]


def test_starting_waits_only_once_the_pool_is_full_and_reuses_its_buffers(machine, path):
    engine = Engine(path, 0)
    for length in range(1, staging.MAX_RUNS + 1):
        engine.start(batch(2, length))
    assert waits(machine) == 0
    allocations = machine.calls["cudaMalloc"], machine.calls["cudaMallocHost"]
    for length in range(1, 41):
        engine.start(batch(3, length))
    assert waits(machine) == 40
    assert (machine.calls["cudaMalloc"], machine.calls["cudaMallocHost"]) == allocations


def test_one_batch_at_a_time_needs_one_pinned_buffer(machine, path):
    engine = Engine(path, 0)
    for length in range(1, 20):
        engine.start(batch(2, length))()
    assert machine.calls["cudaMallocHost"] == 1


def test_large_batches_pin_only_two_buffers(machine, path, monkeypatch):
    monkeypatch.setattr(staging, "MAX_PINNED_BYTES", 1 << 20)
    engine = Engine(path, 0)
    for _ in range(5):
        engine.start(batch(64, 512))
    assert machine.calls["cudaMallocHost"] == 2


def test_closing_frees_everything_even_while_an_error_is_held(machine, path):
    engine = Engine(path, 0)
    for seed in range(5):
        engine.start(batch(1, 8, seed))
    with pytest.raises(EngineError) as held:
        engine.start({**batch(2, 4), "mask": batch(2, 5)["mask"]})
    engine.close()
    engine.close()
    assert held.tb and not machine.live


def test_an_engine_that_is_dropped_is_freed_and_its_batch_survives(machine, path):
    collect = Engine(path, 0).start(batch(2, 4))
    assert not machine.live
    assert_encodes(collect(), batch(2, 4))


def test_engines_on_two_gpus_can_take_turns(machine, path):
    engines = [Engine(path, 0), Engine(path, 1)]
    started = [(engines[seed % 2].start(batch(2, 4, seed)), seed) for seed in range(10)]
    for collect, seed in started:
        assert_encodes(collect(), batch(2, 4, seed))


def test_a_full_gpu_is_a_memory_error_and_a_smaller_batch_then_runs(machine, path):
    engine = Engine(path, 0)
    earlier = engine.start(batch(2, 4))
    machine.memory_bytes = 2 << 20
    with pytest.raises(MemoryError):
        engine.start(batch(128, 512))
    assert_encodes(engine.start(batch(4, 512))(), batch(4, 512))
    assert_encodes(earlier(), batch(2, 4))


def test_weights_that_do_not_fit_are_a_memory_error(machine, path):
    machine.memory_bytes = 100
    with pytest.raises(MemoryError, match="OutOfMemory"):
        Engine(path, 0)


def test_a_refused_run_gives_tensorrts_reason_and_spares_other_batches(machine, path):
    engine = Engine(path, 0)
    earlier = engine.start(batch(2, 4))
    machine.enqueue_error = "Myelin graph failed"
    with pytest.raises(EngineError, match=r"TensorRT said: Myelin graph failed$"):
        engine.start(batch(3, 4))
    machine.enqueue_error = None
    assert_encodes(engine.start(batch(3, 4))(), batch(3, 4))
    assert_encodes(earlier(), batch(2, 4))


def test_a_capture_that_cuda_rejects_is_tried_once(machine, path):
    machine.capture_fails = True
    engine = Engine(path, 0)
    for seed in range(8):
        assert_encodes(engine.start(batch(1, 8, seed))(), batch(1, 8, seed))
    assert (machine.calls["cudaStreamBeginCapture"], machine.calls["cudaGraphLaunch"]) == (1, 0)


def test_a_crashed_gpu_gives_errors_rather_than_data_and_can_be_closed(machine, path):
    engine = Engine(path, 0)
    collect = engine.start(batch(2, 4))
    machine.crashed = True
    with pytest.raises(DeviceError, match="cudaErrorIllegalAddress"):
        collect()
    engine.close()
    with pytest.raises(DeviceError, match="failed before this batch"):
        collect()


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [("tensorrt_version", "10.8.0", "from version 11.0.0"), ("gpu_name", "Other GPU", "incompatible device")],
)
def test_an_engine_from_another_version_or_gpu_is_refused(machine, path, setting, value, reason):
    setattr(machine, setting, value)
    with pytest.raises(EngineError, match=f"same TensorRT version for the same GPU model.*{reason}"):
        Engine(path, 0)


def test_an_output_whose_shape_depends_on_the_data_is_refused(machine, tmp_path):
    model = save(tmp_path, "g (float[8] x) => (int64[1, n] y) { y = NonZero (x) }")
    with pytest.raises(EngineError, match=r"\['y'\] depend on the data"):
        Engine(engine_file(model), 0)


def test_an_engine_with_a_shape_input_is_refused(machine, tmp_path):
    model = save(tmp_path, "g (float[4] x, int64[2] shape) => (float[a, b] y) { y = Reshape (x, shape) }")
    with pytest.raises(EngineError, match="'shape' is a shape tensor"):
        Engine(engine_file(model), 0)


def test_no_driver_is_reported_before_tensorrt_is_started(machine, path):
    machine.has_driver = False
    with pytest.raises(DeviceError, match=r"No usable NVIDIA GPU.*InsufficientDriver"):
        Engine(path, 0)
    with pytest.raises(DeviceError, match="No usable NVIDIA GPU"):
        build(path.with_suffix(".onnx"), [LARGE])


def test_missing_cuda_bindings_are_named(path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match="Install `cuda-bindings`"):
        patch.setitem(sys.modules, "cuda.bindings.runtime", None)
        Engine(path, 0)


@pytest.mark.parametrize("found", [None, SimpleNamespace(), SimpleNamespace(__version__="8.6.1")])
def test_a_missing_empty_or_old_tensorrt_is_named(monkeypatch, found):
    monkeypatch.setitem(sys.modules, "tensorrt", found)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    with pytest.raises(DeviceError, match="TensorRT 10 or later is not installed"):
        library.load()


def builds_recorded_after_a_build(folder, cache):
    assert build(encoder(folder), [LARGE], timing_cache=cache)
    return json.loads(cache.read_bytes())["builds"]


def test_the_timing_cache_carries_over_between_builds(machine, tmp_path):
    cache = tmp_path / "new" / "timings"
    assert [builds_recorded_after_a_build(tmp_path, cache) for _ in range(2)] == [1, 2]
    assert list(cache.parent.iterdir()) == [cache]


@pytest.mark.parametrize("content", [b"\xff\x00 damaged", b'{"gpu_name": "Other GPU", "builds": 7}'])
def test_a_damaged_or_foreign_timing_cache_is_replaced(machine, tmp_path, content):
    cache = tmp_path / "timings"
    cache.write_bytes(content)
    assert builds_recorded_after_a_build(tmp_path, cache) == 1


def test_a_timing_cache_that_cannot_be_saved_does_not_lose_the_engine(machine, tmp_path, caplog):
    (tmp_path / "timings").mkdir()
    assert build(encoder(tmp_path), [LARGE], timing_cache=tmp_path / "timings")
    assert "cannot be saved" in caplog.text
    assert not list(tmp_path.glob("*.partial"))
