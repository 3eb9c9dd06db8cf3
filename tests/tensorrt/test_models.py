"""From a model to its answers on TensorRT: on the stand-ins, and under `-m gpu` on the real thing."""

import numpy as np
import pytest
import torch

from sparkinfer import DeviceError, EngineError, OptionError, RowError, build_engine, export_onnx
from sparkinfer.backends.tensorrt import builder
from sparkinfer.backends.tensorrt.engine import Engine
from sparkinfer.backends.tensorrt.launcher import Launcher
from sparkinfer.backends.tensorrt.profiles import ShapeRange, split
from sparkinfer.backends.tensorrt.text_profiles import BATCH_TOKENS, length_bands
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.ner import Ner
from tests.helpers import assert_same_entities, assert_same_labels, pipeline, run, runner, unload_all
from tests.pictures import FILES
from tests.tiny import SENTENCES, users_onnx

TEXTS = [*SENTENCES, " ".join(SENTENCES)]
SHORT = [text[:20] for text in SENTENCES]
FLOAT32 = {"backend": "tensorrt", "precision": "float32"}


@pytest.fixture(params=["double", pytest.param("hardware", marks=pytest.mark.gpu)])
def gpu(request, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKINFER_LOCAL_DIR", str(tmp_path))
    yield request.getfixturevalue("simulated" if request.param == "double" else "hardware")
    unload_all()


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], builder.build
    monkeypatch.setattr(builder, "build", lambda *a, **k: calls.append(a) or build(*a, **k))
    return calls


def test_each_task_equals_torch(gpu, encoder):
    model = encoder("bert", "sequence")
    ours = run(Classification, model, TEXTS, TEXTS[::-1], options=FLOAT32, on="tensorrt")
    assert_same_labels(ours, run(Classification, model, TEXTS, TEXTS[::-1]))
    model = encoder("roberta", "token")
    assert_same_entities(run(Ner, model, TEXTS, options=FLOAT32), run(Ner, model, TEXTS))
    model = encoder("distilbert", "embedding")
    np.testing.assert_allclose(run(Embedding, model, TEXTS, options=FLOAT32), run(Embedding, model, TEXTS), atol=1e-4)
    chosen = {"pooling": "cls", "dimensions": 8, "normalize": True}
    ours = run(Embedding, model, TEXTS, options=FLOAT32, **chosen)
    np.testing.assert_allclose(ours, run(Embedding, model, TEXTS, **chosen), atol=1e-4)


def test_an_image_encoder_equals_torch_when_built_on_the_node_or_ahead(gpu, vision_model, tmp_path):
    model = vision_model("ViT")
    expected = run(Classification, model, FILES)
    assert_same_labels(run(Classification, model, FILES, options={"backend": "tensorrt"}), expected, 1e-2)
    options = {"engine": build_engine(model, tmp_path / "vit.trt", precision="float32")}
    assert_same_labels(run(Classification, model, FILES, options=options, on="tensorrt"), expected)
    with pytest.raises(EngineError, match="On sample images"):
        run(Embedding, model, FILES, options=options)


def test_the_default_is_half_precision_at_any_batch_size_and_is_built_once(gpu, encoder, builds):
    model = encoder("bert", "sequence")
    expected = run(Classification, model, TEXTS)
    for batch_size in (None, 1, 5):
        assert_same_labels(
            run(Classification, model, TEXTS, options={"backend": "tensorrt", "batch_size": batch_size}),
            expected,
            1e-2,
        )
        unload_all()
    assert len(builds) == 1


def test_an_engine_built_ahead_of_time_runs(gpu, encoder, tmp_path):
    model = encoder("bert", "token")
    engine = build_engine(model, tmp_path / "new" / "ner.trt", precision="float32", max_length=24)
    ours = run(Ner, model, TEXTS, options={"engine": engine}, on="tensorrt")
    assert_same_entities(ours, run(Ner, model, TEXTS, options={"max_length": 24}))


@pytest.mark.parametrize("window", [16, 33, 384, 512, 8192])
def test_a_full_batch_of_any_length_takes_two_runs_at_most(window):
    profiles = {index: {"ids": band} for index, band in enumerate(length_bands(window))}
    for length in range(16, window + 1):
        rows = BATCH_TOKENS // length
        assert len(split(profiles, {"ids": (rows, length)}, ["ids"])) <= 2
    assert all(np.prod(band.max) <= BATCH_TOKENS for band in length_bands(window))


def test_an_engine_with_the_overlapping_profiles_of_earlier_releases_runs(gpu, encoder, tmp_path):
    model = encoder("distilbert", "token")
    ranges = [ShapeRange((1, 1), (1, 32), (8, 64)), ShapeRange((1, 1), (512, 32), (512, 64))]
    profiles = [dict.fromkeys(("input_ids", "attention_mask"), limits) for limits in ranges]
    (tmp_path / "x.trt").write_bytes(builder.build(export_onnx(model, tmp_path / "x.onnx"), profiles))
    assert_same_entities(run(Ner, model, TEXTS, options={"engine": tmp_path / "x.trt"}), run(Ner, model, TEXTS))


def test_an_onnx_file_without_a_mask_gets_no_padding_between_our_profiles(gpu, encoder, tmp_path, caplog):
    model = encoder("distilbert", "sequence")
    options = {"backend": "tensorrt", "engine": users_onnx(tmp_path, model, "sequence", ["input_ids"])}
    assert_same_labels(run(Classification, model, TEXTS, options=options), run(Classification, model, TEXTS))
    assert "reads its padding" not in caplog.text


def test_a_fixed_shape_int32_engine_sets_the_window(gpu, encoder, tmp_path):
    model = encoder("distilbert", "sequence")
    file = users_onnx(tmp_path, model, "sequence", shape=(4, 16), dtype=torch.int32)
    ours = run(Classification, model, TEXTS, options={"engine": build_engine(file, tmp_path / "x.trt")})
    assert_same_labels(ours, run(Classification, model, TEXTS, options={"max_length": 16}))


def test_an_engine_without_a_mask_reads_its_padding_and_says_so_once(gpu, encoder, tmp_path, caplog):
    model = encoder("bert", "sequence")
    engine = build_engine(users_onnx(tmp_path, model, "sequence", ["input_ids"], (1, 32)), tmp_path / "x.trt")
    reference = pipeline("text-classification", model)
    ids = reference.tokenizer(SHORT, padding="max_length", max_length=32, return_tensors="pt").input_ids
    expected = reference.model(ids).logits.softmax(-1).max(-1).values.detach()
    for _ in range(2):
        ours = run(Classification, model, SHORT, options={"engine": engine})
        np.testing.assert_allclose([row["score"] for row in ours], expected, atol=1e-4)
        unload_all()
    assert caplog.text.count("reads its padding") == 1
    with pytest.raises(EngineError, match="token_type_ids"):
        run(Classification, model, SHORT, SHORT, options={"engine": engine, "on_error": "null"})


def test_a_varying_engine_without_a_mask_is_given_no_padding(gpu, encoder, tmp_path):
    model = encoder("distilbert", "sequence")
    file = users_onnx(tmp_path, model, "sequence", ["input_ids"])
    engine = build_engine(file, tmp_path / "x.trt", shapes={"input_ids": [(1, 1), (2, 16), (4, 64)]})
    assert_same_labels(run(Classification, model, TEXTS, options={"engine": engine}), run(Classification, model, TEXTS))


def test_an_engine_from_another_model_is_refused(gpu, encoder, tmp_path):
    engine = build_engine(encoder("distilbert", "sequence"), tmp_path / "x.trt")
    with pytest.raises(EngineError, match="Pass the model that the engine was built from"):
        run(Classification, encoder("bert", "sequence"), TEXTS, options={"engine": engine, "on_error": "null"})


@pytest.mark.parametrize("gpu", ["double"], indirect=True)
class TestFaults:
    def test_a_new_engine_that_answers_wrongly_is_not_kept(self, gpu, encoder, monkeypatch, builds):
        model, start = encoder("bert", "sequence"), Engine.start
        with monkeypatch.context() as patch:
            patch.setattr(Engine, "start", lambda *a: lambda: {k: -v for k, v in start(*a)().items()})
            with pytest.raises(EngineError, match="200% away from the model's"):
                run(Classification, model, TEXTS, options=FLOAT32)
        assert_same_labels(run(Classification, model, TEXTS, options=FLOAT32), run(Classification, model, TEXTS))
        assert len(builds) == 2

    @pytest.mark.parametrize("faulty", range(3))
    def test_every_profile_is_checked(self, gpu, encoder, monkeypatch, tmp_path, faulty):
        model, start = encoder("bert", "sequence"), Launcher.start
        engine = build_engine(model, tmp_path / "x.trt")

        def wrong_on_one_profile(launcher, profile, feeds):
            wait = start(launcher, profile, feeds)
            return lambda: {name: -values if profile == faulty else values for name, values in wait().items()}

        monkeypatch.setattr(Launcher, "start", wrong_on_one_profile)
        for options in ({"backend": "tensorrt"}, {"engine": engine}):
            with pytest.raises(EngineError, match=f"in profile {faulty} are 200% away"):
                run(Classification, model, TEXTS, options=options)

    def test_rows_that_overflow_are_redone_or_refused(self, gpu, encoder, monkeypatch, tmp_path):
        model, start = encoder("bert", "sequence"), Engine.start
        own, brought = ({"backend": "tensorrt"}, {"engine": build_engine(model, tmp_path / "x.trt")})
        for options in (own, brought):
            run(Classification, model, TEXTS, options=options)

        def overflowing(engine, feeds, profile):
            long = feeds["attention_mask"].sum(axis=1, keepdims=True) > 20
            return lambda: {k: np.where(long, np.nan, v) for k, v in start(engine, feeds, profile)().items()}

        monkeypatch.setattr(Engine, "start", overflowing)
        redone = run(Classification, model, TEXTS, options=own)
        with pytest.raises(RowError, match="NaN or infinity"):
            run(Classification, model, TEXTS, options=brought)
        assert_same_labels(redone, run(Classification, model, TEXTS), 1e-2)


def test_no_driver_is_a_clear_error(encoder):
    if torch.cuda.is_available():
        pytest.skip("this machine has a driver")
    with pytest.raises(DeviceError, match="driver"):
        run(Classification, encoder("bert", "sequence"), TEXTS, options={**FLOAT32, "on_error": "null"})
    with pytest.raises(OptionError, match="only on a GPU"):
        runner(Classification, encoder("bert", "sequence"), {"backend": "tensorrt", "device": "cpu"})
