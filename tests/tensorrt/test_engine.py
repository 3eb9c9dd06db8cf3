"""What an engine does, on the stand-ins and on hardware alike."""

from contextlib import closing

import numpy as np
import pytest

from sparkinfer.backends.tensorrt import cuda, launcher, staging
from sparkinfer.backends.tensorrt.engine import Engine
from sparkinfer.backends.tensorrt.profiles import ShapeRange
from sparkinfer.errors import DeviceError, EngineError
from sparkinfer.tensors import TensorSpec
from tests.tensorrt.graphs import WIDE, assert_encodes, batch, encoder, engine_file, profile, save

pytestmark = pytest.mark.usefixtures("anywhere")


def opened(onnx_file, *profiles):
    return closing(Engine(engine_file(onnx_file, *profiles), 0))


def check(engine, rows, length, seed=0):
    feeds = batch(rows, length, seed)
    assert_encodes(engine.start(feeds)(), feeds)


@pytest.fixture
def engine(anywhere, tmp_path):
    with opened(encoder(tmp_path), WIDE) as engine:
        yield engine


@pytest.fixture
def launches(monkeypatch):
    """Each CUDA graph, once for each time that it is launched."""
    graphs, launch = [], cuda.Graph.launch
    monkeypatch.setattr(cuda.Graph, "launch", lambda graph: (graphs.append(graph), launch(graph)))
    return graphs


@pytest.fixture
def runs(monkeypatch):
    """The profile and the feeds of each run."""
    seen, start = [], launcher.Launcher.start

    def spy(self, index, feeds):
        seen.append((index, feeds))
        return start(self, index, feeds)

    monkeypatch.setattr(launcher.Launcher, "start", spy)
    return seen


def test_a_gpu_tells_its_model():
    gpu = cuda.Gpu(0)
    assert gpu.name().isprintable() and gpu.name()


def test_an_engine_describes_its_tensors_and_profiles(engine):
    assert engine.inputs == (TensorSpec("ids", np.int64, (-1, -1)), TensorSpec("mask", np.int64, (-1, -1)))
    assert set(engine.outputs) == {
        TensorSpec("logits", np.dtype("float32"), (-1, 3)),
        TensorSpec("hidden", np.dtype("float32"), (-1, -1, 16)),
    }
    assert engine.profiles == (WIDE,)


def test_every_shape_in_the_profile_is_computed(engine):
    for rows, length in [(1, 1), (8, 64), (3, 17), (8, 1), (1, 64)]:
        check(engine, rows, length)


def test_many_batches_can_be_started_first_and_collected_in_any_order(engine):
    batches = [batch(1 + index % 8, 1 + index % 5 * 13, index) for index in range(6 * staging.MAX_RUNS)]
    started = [engine.start(feeds) for feeds in batches]
    for index in np.random.default_rng(0).permutation(len(batches)):
        assert_encodes(started[index](), batches[index])


def test_results_outlast_later_batches_and_the_engine(engine):
    first, second = batch(4, 9, seed=1), batch(4, 9, seed=2)
    outputs = engine.start(first)()
    collect = engine.start(second)
    engine.close()
    assert_encodes(outputs, first)
    assert_encodes(collect(), second)
    with pytest.raises(EngineError, match="closed"):
        engine.start(first)


def test_feeds_may_be_overwritten_once_started(engine):
    feeds = batch(4, 9)
    collect = engine.start(feeds)
    feeds["ids"][:] = 0
    assert_encodes(collect(), batch(4, 9))


def test_strided_feeds_are_read_and_unused_ones_ignored(engine):
    feeds = {name: np.asfortranarray(array)[::-1] for name, array in batch(4, 9).items()}
    assert_encodes(engine.start({**feeds, "segments": np.zeros(1)})(), feeds)


def test_buffers_grow_under_queued_batches_and_graphs(tmp_path, launches):
    with opened(encoder(tmp_path), profile((1, 1), (8, 64), (128, 512))) as engine:
        shapes = [(1, 8)] * 4 + [(2, 9), (64, 512), (1, 8), (128, 512), (1, 8), (2, 9)]
        batches = [batch(*shape, seed) for seed, shape in enumerate(shapes)]
        for collect, feeds in [(engine.start(feeds), feeds) for feeds in batches]:
            assert_encodes(collect(), feeds)
    assert len(launches) == 3


def test_the_tightest_profile_is_used(tmp_path, runs):
    profiles = [
        profile((1, 1), (2, 32), (4, 64)),
        profile((1, 1), (8, 8), (16, 16)),
        profile((1, 1), (1, 8), (1, 16)),
    ]
    with opened(encoder(tmp_path), *profiles) as engine:
        assert engine.profiles == tuple(profiles)
        for shape in [(1, 8), (2, 8), (2, 40), (16, 16), (1, 17), (1, 16), (5, 40)]:
            check(engine, *shape)
    assert [index for index, _ in runs] == [2, 1, 0, 1, 0, 2, 0, 0]


def test_too_many_rows_are_split_and_too_few_are_padded_with_a_real_row(tmp_path, runs):
    with opened(encoder(tmp_path), profile((3, 1), (4, 8), (8, 16))) as engine:
        check(engine, 17, 5)
        check(engine, 1, 5)
    assert [len(feeds["ids"]) for _, feeds in runs] == [8, 8, 3, 3]
    assert all(feeds["mask"].any(axis=1).all() for _, feeds in runs)


def test_a_fixed_int32_engine_takes_any_number_of_int64_rows(tmp_path, launches):
    with opened(encoder(tmp_path, rows=4, length=12, integer="int32")) as engine:
        assert engine.inputs[0] == TensorSpec("ids", np.int32, (4, 12))
        assert engine.profiles == (profile((4, 12), (4, 12), (4, 12)),)
        for rows in (1, 4, 19):
            check(engine, rows, 12)
        assert launches
        with pytest.raises(EngineError, match=r"'ids' is int32, which cannot hold the int64"):
            engine.start({**batch(4, 12), "ids": np.full((4, 12), 2**31)})


def test_an_input_without_rows_goes_whole_to_each_piece(tmp_path):
    model = save(tmp_path, "g (float[n, 2] x, float[2] shift) => (float[n, 2] y) { y = Add (x, shift) }")
    x, shift = np.arange(14.0).reshape(7, 2), np.array([0.5, -1])
    with opened(model, {"x": ShapeRange((1, 2), (2, 2), (2, 2))}) as engine:
        np.testing.assert_array_equal(engine.start({"x": x, "shift": shift})()["y"], x + shift)


def test_a_batch_is_not_split_when_an_output_mixes_its_rows(tmp_path):
    model = save(tmp_path, "g (float[n, 2] x) => (float[2] y) { y = ReduceMax <axes = [0], keepdims = 0> (x) }")
    with opened(model, {"x": ShapeRange((1, 2), (2, 2), (2, 2))}) as engine:
        np.testing.assert_array_equal(engine.start({"x": np.eye(2)})()["y"], [1, 1])
        with pytest.raises(EngineError, match="'y' does not have a row for each input row"):
            engine.start({"x": np.ones((4, 2))})()


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        (batch(2, 65), r"\(2, 65\).*outside the engine's profiles.*\(8, 64\)"),
        (batch(0, 4), "outside the engine's profiles"),
        ({"ids": np.ones(4, int), "mask": np.ones(4, int)}, "outside the engine's profiles"),
        ({**batch(9, 4), "mask": np.ones((10, 4), int)}, "the same for each input"),
        ({**batch(2, 4), "mask": np.ones((2, 5), int)}, "agree with one another"),
        ({"ids": np.ones((2, 4), int)}, r"needs the inputs \['mask'\]"),
        ({**batch(2, 4), "ids": np.full((2, 4), 0.5)}, "cannot hold the float64"),
        ({**batch(2, 4), "ids": np.full((2, 4), "1")}, "cannot hold the <U1"),
    ],
)
def test_bad_feeds_are_refused_and_the_engine_goes_on(engine, feeds, message):
    with pytest.raises(EngineError, match=message):
        engine.start(feeds)
    check(engine, 2, 4)


def test_small_shapes_that_recur_replay_graphs_between_other_work(engine, launches):
    for seed in range(launcher.RUNS_BEFORE_GRAPH + 4):
        check(engine, 1, 8, seed)
        check(engine, 1, 16, seed)
        check(engine, 2, 20 + seed)
    assert (len(set(launches)), len(launches)) == (2, 6)


def test_graphs_are_few_and_only_for_small_shapes(engine, launches, monkeypatch):
    monkeypatch.setattr(launcher, "MAX_GRAPHS", 2)
    monkeypatch.setattr(launcher, "MAX_GRAPH_ELEMENTS", 100)
    for seed in range(5):
        check(engine, 8, 64, seed)
    assert not launches
    for seed in range(5):
        for length in (3, 4, 5):
            check(engine, 1, length, seed)
    assert len(set(launches)) == 2


def test_a_capture_that_breaks_leaves_the_engine_working(engine, launches, monkeypatch):
    def break_capture(stream, enqueue):
        def enqueue_and_fail():
            enqueue()
            raise EngineError("A layer cannot be captured.")

        return cuda.Graph(stream, enqueue_and_fail)

    monkeypatch.setattr(launcher, "Graph", break_capture)
    for seed in range(6):
        check(engine, 1, 8, seed)
    assert not launches


def test_a_request_for_too_much_memory_is_a_memory_error_and_the_engine_goes_on(engine):
    with pytest.raises(MemoryError, match="batch_size"):
        cuda.DeviceBuffer(cuda.Gpu(0), 1 << 46)
    check(engine, 2, 4)


def test_a_bfloat16_output_is_refused_with_the_fix(tmp_path):
    model = save(tmp_path, "g (float[8] x) => (bfloat16[8] y) { y = Cast <to = 16> (x) }")
    with pytest.raises(EngineError, match=r"'y' is BF16.*Cast it to float32"):
        opened(model)


def test_a_missing_empty_truncated_or_foreign_file_is_a_clear_error(tmp_path):
    path = engine_file(encoder(tmp_path), WIDE)
    whole = path.read_bytes()
    with pytest.raises(EngineError, match="cannot be read"):
        Engine(tmp_path / "absent.trt", 0)
    path.write_bytes(b"")
    with pytest.raises(EngineError, match="is empty"):
        Engine(path, 0)
    for content in (whole[:5], whole[: len(whole) // 2], whole[:-1], (tmp_path / "model.onnx").read_bytes()):
        path.write_bytes(content)
        with pytest.raises(EngineError, match=r"must be whole.*TensorRT said: (?!nothing)"):
            Engine(path, 0)


def test_a_gpu_that_is_not_there_is_a_clear_error(tmp_path):
    with pytest.raises(DeviceError, match="no GPU 99"):
        Engine(tmp_path / "model.trt", 99)
