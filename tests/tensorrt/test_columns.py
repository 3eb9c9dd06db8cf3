"""Any engine on array columns."""

import sys
from contextlib import closing

import numpy as np
import onnx
import pyarrow as pa
import pytest

from sparkinfer import OptionError, RowError, build_engine
from sparkinfer.backends.tensorrt.engine import Engine
from sparkinfer.runner.counters import Counters
from sparkinfer.runner.tensors import EngineRunner, output_type

GRAPH = """<ir_version: 8, opset_import: ["" : 17]>
g (float[n, m, 2] x, int32[n] k) => (float[n, m, 2] inverse, int32[n] twice) {
    inverse = Reciprocal(x)
    twice = Add(k, k)
}"""
SHAPES = {"x": [(1, 1, 2), (2, 2, 2), (2, 3, 2)], "k": [(1,), (2,), (2,)]}
NOTHING = {"inverse": None, "twice": None}


def built(folder):
    onnx.save(onnx.parser.parse_model(GRAPH), folder / "m.onnx")
    return build_engine(folder / "m.onnx", folder / "m.trt", shapes=SHAPES)


@pytest.fixture
def run(anywhere, tmp_path):
    with closing(Engine(built(tmp_path), 0)) as engine:

        def run(xs, kind=None, raises=True):
            columns = [pa.array(xs), pa.array(range(len(xs)))]
            runner = EngineRunner(engine, kind or output_type(engine.outputs), None, raises, Counters())
            return runner.run(columns).to_pylist()

        yield run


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
        ([[0, 1]], "NaN or inf"),
    ],
)
def test_a_bad_row_fails_alone(run, bad, message):
    with pytest.raises(RowError, match=message):
        run([[[1, 1]], bad])
    assert run([[[1, 1]], bad], raises=False) == [{"inverse": [[1, 1]], "twice": 0}, NOTHING]


def test_the_driver_reads_the_schema_from_the_engine_or_asks_for_it(simulated, tmp_path, monkeypatch):
    from sparkinfer import tensorrt_udf

    engine = built(tmp_path)
    assert tensorrt_udf(engine).returnType.simpleString() == "struct<inverse:array<array<float>>,twice:int>"
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    with pytest.raises(OptionError, match="Pass schema="):
        tensorrt_udf(engine)
