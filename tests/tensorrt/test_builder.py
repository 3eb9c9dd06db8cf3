"""Real engines, built by the installed TensorRT. TensorRT-RTX does that without a GPU."""

import numpy as np
import pytest

from sparkinfer import build_engine
from sparkinfer.backends.tensorrt import library
from sparkinfer.backends.tensorrt.builder import build
from sparkinfer.backends.tensorrt.profiles import ShapeRange
from sparkinfer.errors import EngineError
from tests.tensorrt.graphs import WIDE, encoder, profile, save


@pytest.fixture
def built(monkeypatch):
    """What TensorRT itself reports of the network and the settings, since the engine cannot be loaded."""
    api = library.load().api
    seen = {"profiles": []}
    add_profile, build_network = (
        api.IBuilderConfig.add_optimization_profile,
        api.Builder.build_serialized_network,
    )

    set_shape = api.IOptimizationProfile.set_shape

    def spy_shape(native, name, *limits):
        seen.setdefault("named", []).append(name)
        return set_shape(native, name, *limits)

    def spy_profile(config, native):
        seen["profiles"].append({name: tuple(map(tuple, native.get_shape(name))) for name in seen.pop("named")})
        return add_profile(config, native)

    def spy_build(builder, network, config):
        inputs = map(network.get_input, range(network.num_inputs))
        seen["inputs"] = [(each.name, api.nptype(each.dtype), tuple(each.shape)) for each in inputs]
        seen["strongly_typed"] = network.get_flag(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        seen["tf32"] = config.get_flag(api.BuilderFlag.TF32)
        assert config.num_optimization_profiles == len(seen["profiles"])
        return build_network(builder, network, config)

    monkeypatch.setattr(api.IOptimizationProfile, "set_shape", spy_shape)
    monkeypatch.setattr(api.IBuilderConfig, "add_optimization_profile", spy_profile)
    monkeypatch.setattr(api.Builder, "build_serialized_network", spy_build)
    return seen


def assert_is_engine(content):
    assert isinstance(content, bytes)
    assert content[1:4] == b"trt"


def test_an_engine_is_strongly_typed_without_tf32_and_has_each_profile(tmp_path, built):
    profiles = [WIDE, profile((1, 1), (1, 128), (2, 512))]
    assert_is_engine(build(encoder(tmp_path), profiles, timing_cache=tmp_path / "timings"))
    assert built == {
        "inputs": [("ids", np.int64, (-1, -1)), ("mask", np.int64, (-1, -1))],
        "profiles": profiles,
        "strongly_typed": True,
        "tf32": False,
    }


def test_a_model_of_fixed_shapes_needs_no_profile(tmp_path, built):
    assert_is_engine(build(encoder(tmp_path, rows=1, length=8, integer="int32"), []))
    assert built["inputs"] == [("ids", np.int32, (1, 8)), ("mask", np.int32, (1, 8))]


def test_weights_stored_beside_the_model_are_read(tmp_path):
    model = encoder(tmp_path, save_as_external_data=True, location="weights.bin", size_threshold=100)
    assert_is_engine(build(model, [WIDE]))
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(EngineError, match="data files beside it"):
        build(model, [WIDE])


@pytest.mark.parametrize(
    ("profiles", "message"),
    [
        ([], "Give each a range"),
        ([WIDE, {"ids": WIDE["ids"]}], r"'mask'.*Give each a range"),
        ([{**WIDE, "typo": WIDE["ids"]}], r"names \['typo'\]"),
        ([profile((4, 1), (2, 1), (8, 8))], "min <= opt <= max"),
        ([profile((1, 1), (9, 1), (8, 8))], "min <= opt <= max"),
        ([profile((1,), (1,), (8,))], "does not suit the input 'ids'"),
    ],
)
def test_a_bad_profile_is_refused_with_its_cause(tmp_path, profiles, message):
    with pytest.raises(EngineError, match=message):
        build(encoder(tmp_path), profiles)


def test_a_profile_cannot_vary_a_fixed_axis(tmp_path):
    with pytest.raises(EngineError, match=r"of shape \(-1, 8\)"):
        build(encoder(tmp_path, length=8), [WIDE])


def test_a_failed_build_gives_tensorrts_reason(tmp_path):
    clashing = {"ids": WIDE["ids"], "mask": ShapeRange((1, 100), (4, 100), (8, 200))}
    with pytest.raises(EngineError, match=r"cannot build an engine.*TensorRT said: .*length"):
        build(encoder(tmp_path), [clashing])


def test_an_unsupported_operator_is_named(tmp_path):
    model = save(tmp_path, "g (float[2] x) => (float[2] y) { y = Frobnicate (x) }")
    with pytest.raises(EngineError, match=r"(?s)cannot read.*Frobnicate"):
        build(model, [])


def test_a_missing_empty_or_truncated_model_is_a_clear_error(tmp_path):
    with pytest.raises(EngineError, match="no ONNX file"):
        build(tmp_path / "absent.onnx", [WIDE])
    model = encoder(tmp_path)
    for content in (model.read_bytes()[:1000], b""):
        model.write_bytes(content)
        with pytest.raises(EngineError, match="whole ONNX model"):
            build(model, [WIDE])


@pytest.mark.parametrize(
    ("family", "head", "precision"),
    [("bert", "sequence", "auto"), ("roberta", "token", "float32"), ("distilbert", "embedding", "bfloat16")],
)
def test_our_exports_build_with_profiles_that_cover_the_runners_batches(
    request, tmp_path, built, family, head, precision
):
    model = request.getfixturevalue("encoder")(family, head)
    assert_is_engine(build_engine(model, tmp_path / "m.trt", precision=precision).read_bytes())
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    assert built["inputs"] == [(name, np.int64, (-1, -1)) for name in names]
    ranges = [((1, 1), (1, 32), (8, 64)), ((1, 1), (1024, 16), (1024, 32)), ((1, 33), (512, 48), (512, 64))]
    assert built["profiles"] == [dict.fromkeys(names, limits) for limits in ranges]
    assert built["strongly_typed"]
