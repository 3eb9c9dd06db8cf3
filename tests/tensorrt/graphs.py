"""Small ONNX models, with their arithmetic in NumPy."""

import numpy as np
import onnx

from sparkinfer.backends.tensorrt.builder import build
from sparkinfer.backends.tensorrt.profiles import ShapeRange

TABLE = np.random.default_rng(0).normal(size=(50, 16)).astype(np.float32)
HEAD = np.random.default_rng(1).normal(size=(16, 3)).astype(np.float32)


def save(folder, text, weights=(), **options):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights)
    path = folder / "model.onnx"
    onnx.save(model, path, **options)
    return path


def encoder(folder, rows="rows", length="length", integer="int64", **options):
    """Embeds, then pools over the mask. As in a real encoder, a fully masked row gives NaN."""
    text = f"""
        encoder ({integer}[{rows}, {length}] ids, {integer}[{rows}, {length}] mask)
            => (float[{rows}, 3] logits, float[{rows}, {length}, 16] hidden) {{
            one = Constant <value = int64[1] {{1}}> ()
            two = Constant <value = int64[1] {{2}}> ()
            embedded = Gather (table, ids)
            flat = Cast <to = 1> (mask)
            weights = Unsqueeze (flat, two)
            hidden = Mul (embedded, weights)
            total = ReduceSum <keepdims = 0> (hidden, one)
            count = ReduceSum <keepdims = 0> (weights, one)
            mean = Div (total, count)
            logits = MatMul (mean, head)
        }}"""
    return save(folder, text, [("table", TABLE), ("head", HEAD)], **options)


def profile(low, best, high):
    return dict.fromkeys(["ids", "mask"], ShapeRange(low, best, high))


WIDE = profile((1, 1), (4, 16), (8, 64))


def engine_file(onnx_file, *profiles):
    path = onnx_file.with_suffix(".trt")
    path.write_bytes(build(onnx_file, profiles))
    return path


def batch(rows, length, seed=0):
    random = np.random.default_rng([rows, length, seed])
    mask = np.arange(length) < random.integers(1, length + 1, (rows, 1))
    return {"ids": random.integers(0, len(TABLE), (rows, length)), "mask": mask.astype(np.int64)}


def assert_encodes(outputs, feeds):
    hidden = TABLE[feeds["ids"]] * feeds["mask"][..., None]
    logits = hidden.sum(1) / feeds["mask"].sum(1, keepdims=True) @ HEAD
    assert {name: (array.shape, array.dtype) for name, array in outputs.items()} == {
        "logits": (logits.shape, np.float32),
        "hidden": (hidden.shape, np.float32),
    }
    np.testing.assert_allclose(outputs["hidden"], hidden, rtol=0, atol=1e-6)
    # Tight enough that TF32 would fail.
    np.testing.assert_allclose(outputs["logits"], logits, rtol=0, atol=2e-5)
