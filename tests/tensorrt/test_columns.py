"""Any engine on array columns."""

import sys

import numpy as np
import onnx
import pyarrow as pa
import pytest

from sparkinfer import OptionError, RowError, build_engine
from sparkinfer.backends.base import Placement
from sparkinfer.backends.onnx.prepare import user_engine
from sparkinfer.backends.tensorrt.engine import Engine
from sparkinfer.models.cache import Cache
from sparkinfer.options import Options
from sparkinfer.runner.job import plan_engine
from sparkinfer.runner.runner import Runner
from tests.helpers import unload_all

GRAPH = """<ir_version: 8, opset_import: ["" : 17]>
g (float[n, m, 2] x, int32[n] k) => (float[n, m, 2] inverse, int32[n] twice) {
    inverse = Reciprocal(x)
    twice = Add(k, k)
}"""
SHAPES = {"x": [(1, 1, 2), (2, 2, 2), (2, 3, 2)], "k": [(1,), (2,), (2,)]}
KIND = pa.struct([("inverse", pa.list_(pa.list_(pa.float32()))), ("twice", pa.int32())])
NOTHING = {"inverse": None, "twice": None}


def built(folder):
    onnx.save(onnx.parser.parse_model(GRAPH), folder / "m.onnx")
    return build_engine(folder / "m.onnx", folder / "m.trt", shapes=SHAPES)


@pytest.fixture
def runner(anywhere, tmp_path):
    engine = user_engine(built(tmp_path), Cache(None))

    def runner(kind=KIND, **options):
        return Runner(plan_engine("m.trt", engine, kind, Options(**options)), Placement(0))

    yield runner
    unload_all()


@pytest.fixture
def run(runner):
    def run(xs, kind=KIND, raises=True):
        ours = runner(kind, on_error="raise" if raises else "null")
        return ours.run(pa.array(xs), pa.array(range(len(xs)))).to_pylist()

    return run


def test_rows_of_different_shapes_come_back_in_order(run):
    xs = [[[1, 2]], [[4, 8], [1, 1]], None, [[2, 2]], [[8, 4]], [[1, 4]]]
    expected = [{"inverse": (1 / np.array(x)).tolist(), "twice": 2 * i} if x else NOTHING for i, x in enumerate(xs)]
    assert run(xs) == expected


def test_flat_arrays_stand_for_tensors_in_both_directions(run):
    kind = pa.struct([("inverse", pa.list_(pa.float64()))])
    assert run([[1, 2, 4, 8]], kind) == [{"inverse": [1, 0.5, 0.25, 0.125]}]
    with pytest.raises(OptionError, match="the engine's outputs are"):
        run([[1, 2]], pa.struct([("other", pa.int32())]))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([[1, 2], [3]], "ragged"),
        ([[1, None]], "holds a null"),
        ([[1, 2]] * 4, "outside the engine's"),
        ([[1, 2], None], "holds a null"),
        ([[1, 2, 3]], "outside the engine's"),
        ([], "outside the engine's"),
        ([[1e300, 1]], "cannot hold"),
        ([[0, 1]], "NaN or inf"),
    ],
)
def test_a_bad_row_fails_alone(run, bad, message):
    with pytest.raises(RowError, match=message):
        run([[[1, 1]], bad])
    assert run([[[1, 1]], bad], raises=False) == [{"inverse": [[1, 1]], "twice": 0}, NOTHING]


def test_a_flat_row_that_fits_no_shape_fails_alone(run):
    with pytest.raises(RowError, match=r"has the shape \[3\], and the engine takes \[-1, 2\]"):
        run([[1, 1], [1, 2, 3]])
    assert run([[1, 2, 3], [1, 1]], raises=False) == [NOTHING, {"inverse": [[1, 1]], "twice": 2}]


def test_columns_of_the_wrong_number_or_type_are_refused(runner):
    with pytest.raises(OptionError, match=r"takes the columns \(x, k\), but was given 1"):
        runner(on_error="null").run(pa.array([[1, 2]]))
    with pytest.raises(OptionError, match="Column 2 is string"):
        runner(on_error="null").run(pa.array([[1, 2]]), pa.array(["a"]))


def test_the_counters_tell_what_happened(runner):
    ours = runner(on_error="null", batch_size=2)
    xs = pa.array([[9, 9], [1, 2], None, [0, 1], [2, 2], [1, 1, 1, 1]])[1:]  # Spark's columns may be slices.
    assert ours.run(xs, pa.array(range(5))).field("twice").to_pylist() == [0, None, None, 6, 8]
    counters = ours.counters
    assert (counters.rows, counters.nulls, counters.failures, counters.batches) == (5, 1, 1, 3)
    assert (counters.model_loads, counters.backends, counters.devices) == (1, {"tensorrt"}, {"cuda:0"})


def test_a_batch_that_runs_out_of_memory_is_divided(runner, monkeypatch):
    start = Engine.start

    def cramped(engine, feeds):
        if feeds["x"].size > 4:
            raise MemoryError
        return start(engine, feeds)

    monkeypatch.setattr(Engine, "start", cramped)
    ours, xs = runner(on_error="null"), [[1, 2]] * 7 + [[1] * 6]
    assert ours.run(pa.array(xs), pa.array(range(8))).field("twice").to_pylist() == [*range(0, 14, 2), None]
    assert ours.counters.memory_retries > 0


def test_the_driver_reads_the_schema_from_the_engine_or_asks_for_it(simulated, tmp_path, monkeypatch):
    from sparkinfer import tensorrt_udf

    engine = built(tmp_path)
    assert tensorrt_udf(engine).returnType.simpleString() == "struct<inverse:array<array<float>>,twice:int>"
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    with pytest.raises(OptionError, match="Pass schema="):
        tensorrt_udf(engine)
