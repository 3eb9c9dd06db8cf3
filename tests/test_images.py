"""Labels and vectors for images, beside transformers' own."""

import numpy as np
import pytest
import torch
import transformers

from sparkinfer import EngineError, ModelError, OptionError, export_onnx
from sparkinfer.backends.base import Placement
from sparkinfer.models import media
from sparkinfer.runner import saving
from sparkinfer.runner.job import plan
from sparkinfer.runner.loaded import _loaded
from sparkinfer.runner.runner import Runner
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.zero_shot import ZeroShot
from tests import simulated_cuda
from tests.helpers import assert_same_labels, pipeline, run, runner, unload_all
from tests.pictures import FILES, as_file, opened, picture
from tests.tiny import SENTENCES

pytestmark = pytest.mark.versions

GENERAL = {"backend": "transformers"}
LABELS = ["shop", "dogs outside", "a slow film"]


def best_labels(task, model, files=FILES, **keywords):
    return [row[0] for row in pipeline(task, model)(list(map(opened, files)), **keywords)]


@torch.inference_mode()
def outputs_of(model, method="__call__"):
    inputs = transformers.AutoImageProcessor.from_pretrained(model)(list(map(opened, FILES)), return_tensors="pt")
    return getattr(transformers.AutoModel.from_pretrained(model), method)(**inputs)


def pooled(outputs):
    return getattr(outputs, "pooler_output", outputs).flatten(1).numpy()


def assert_same_vectors(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


@pytest.mark.parametrize(
    ("family", "changes", "backend"),
    [
        ("ViT", {}, "packed"),
        ("Dinov2", {}, "packed"),
        ("Dinov2", {"use_swiglu_ffn": True}, "packed"),
        ("ResNet", {}, "packed"),
        ("ResNet", {"layer_type": "basic", "downsample_in_first_stage": True}, "packed"),
        ("CLIP", {}, "packed"),
        ("Siglip", {}, "packed"),
        ("ConvNext", {}, "transformers"),
        ("MobileViT", {}, "transformers"),
    ],
)
def test_labels_are_the_pipelines(vision_model, family, changes, backend):
    model = vision_model(family, **changes)
    ours = runner(Classification, model, on=backend, top_k=5)
    assert (ours.task.spec.image_steps is None) == (family == "MobileViT")  # Its processor swaps the channels.
    theirs = pipeline("image-classification", model)(list(map(opened, FILES)))
    for row, expected in zip(ours.run(FILES).to_pylist(), theirs, strict=True):
        assert_same_labels(row["scores"], expected)


@pytest.mark.parametrize("options", [{}, GENERAL])
@pytest.mark.parametrize("family", ["ViT", "Dinov2", "ResNet"])
def test_a_classifiers_vectors_are_those_before_its_head(vision_model, family, options):
    model = vision_model(family)
    outputs = outputs_of(model)
    expected = outputs.last_hidden_state[:, 0].numpy() if family == "ViT" else pooled(outputs)
    assert_same_vectors(run(Embedding, model, FILES, options=options), expected)


@pytest.mark.parametrize("options", [{}, GENERAL])
def test_image_vectors_are_pooled_cut_and_normalised_as_asked(vision_model, options):
    model = vision_model("Dinov2")
    expected = torch.nn.functional.normalize(outputs_of(model).last_hidden_state.mean(1)[:, :8]).numpy()
    ours = run(Embedding, model, FILES, options=options, pooling="mean", dimensions=8, normalize=True)
    assert_same_vectors(ours, expected)


@pytest.mark.parametrize("options", [{}, GENERAL])
@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_two_towers_embed_images_and_texts(vision_model, family, options):
    model, backend = vision_model(family, "Model"), options.get("backend", "packed")
    job = plan(Embedding, model, options)
    assert (job.backend, job.text_backend) == (backend, backend)
    assert_same_vectors(
        Runner(job, Placement()).run(FILES).to_pylist(), pooled(outputs_of(model, "get_image_features"))
    )
    texts = [*SENTENCES[:3], " ".join(SENTENCES)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    inputs = tokenizer(texts, padding="max_length", max_length=64, truncation=True, return_tensors="pt")
    with torch.inference_mode():
        expected = pooled(transformers.AutoModel.from_pretrained(model).get_text_features(inputs["input_ids"]))
    assert_same_vectors(Runner(job.for_text(), Placement()).run(texts).to_pylist(), expected)


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_zero_shot_labels_are_the_pipelines_also_once_saved(vision_model, family, tmp_path):
    model, task = vision_model(family, "Model"), "zero-shot-image-classification"
    saving.save(plan(ZeroShot, model, {}, labels=LABELS), tmp_path, always_weights=True)
    ours = Runner(saving.load(tmp_path), Placement()).run(FILES).to_pylist()
    assert_same_labels(ours, best_labels(task, model, candidate_labels=LABELS))
    ours = run(ZeroShot, model, FILES, labels=LABELS, hypothesis_template="Good {}!")
    assert_same_labels(ours, best_labels(task, model, candidate_labels=LABELS, hypothesis_template="Good {}!"))


def test_torchs_way_of_resizing_is_found_where_the_processor_has_it():
    """It is the way of transformers' processors wherever torchvision is installed."""

    class ByTorch(transformers.ViTImageProcessor().__class__):
        def __call__(self, images, return_tensors):
            levels = torch.from_numpy(np.array(images[0])).permute(2, 0, 1)[None]
            resized = torch.nn.functional.interpolate(levels, (224, 224), mode="bilinear", antialias=True)
            return {"pixel_values": resized / 127.5 - 1}

    assert media._image_steps(ByTorch()).resizes_with == "torch"


def test_a_pipeline_in_memory_brings_its_settings(vision_model):
    users = pipeline("image-classification", vision_model("ViT"), top_k=2, function_to_apply="sigmoid")
    [ours] = run(Classification, users, FILES[:1])
    assert_same_labels(ours["scores"], users(opened(FILES[0])))


@pytest.mark.parametrize("family", ["ViT", "ResNet", "MobileViT"])
def test_a_picture_of_one_colour_has_one_label_at_any_size(vision_model, family):
    sizes = [(64, 64), (1, 1), (3, 3), (40, 3), (1, 40)] + [(1, 60_000)] * (family != "MobileViT")
    rows = run(Classification, vision_model(family), [as_file(picture(size=(1, 1)).resize(size)) for size in sizes])
    assert_same_labels(rows, rows[:1] * len(sizes))


def test_bad_files_fail_alone_in_any_chunk(vision_model):
    files = [as_file(picture(seed, (20, 20))) for seed in range(70)]
    ours = Runner(plan(Classification, vision_model("ViT"), {"on_error": "report"}), Placement(threads=2))
    expected = [row["result"] for row in ours.run(files).to_pylist()]
    bad = {0: b"", 64: files[64][:60], 69: b"/photos/cat.jpg"}
    rows = ours.run([bad.get(place, file) for place, file in enumerate(files)] + [None, files[1]]).to_pylist()
    assert [place for place, row in enumerate(rows) if row["error"]] == list(bad)
    assert rows[70]["result"]["label"] is None
    good = [place for place in range(70) if place not in bad]
    assert_same_labels([rows[place]["result"] for place in [*good, 71]], [expected[place] for place in [*good, 1]])
    assert ours.run([b"no", b"images"]).field("error").null_count == 0


@pytest.mark.parametrize(("family", "changes"), [("ViT", {"num_attention_heads": 1}), ("ResNet", {}), ("ConvNext", {})])
def test_fast_keeps_the_labels(vision_model, family, changes):
    model = vision_model(family, **changes)
    ours = run(Classification, model, FILES, options={"precision": "fast"})
    assert_same_labels(ours, run(Classification, model, FILES), tolerance=0.05)


@pytest.mark.parametrize("family", ["ViT", "ResNet", "ConvNext"])
def test_a_gpu_takes_half_precision(vision_model, family):
    model = vision_model(family)
    with simulated_cuda.installed():
        ours = runner(Classification, model, gpu=0).run(FILES).to_pylist()
        assert [loaded.precision for loaded in _loaded.values()][-1] == "float16"
        unload_all()
    assert_same_labels(ours, run(Classification, model, FILES), tolerance=1e-2)


def test_onnx_runs_our_export_and_a_users_file(vision_model, tmp_path):
    model = vision_model("ResNet")
    expected = run(Classification, model, FILES)
    assert_same_labels(run(Classification, model, FILES, options={"backend": "onnx"}, on="onnx"), expected)
    options = {"engine": export_onnx(model, tmp_path / "model.onnx")}
    assert_same_labels(run(Classification, model, FILES, options=options, on="onnx"), expected)
    with pytest.raises(EngineError, match="On sample images"):
        run(Classification, vision_model("Dinov2"), FILES, options=options)


def test_a_users_graph_that_ends_at_the_hidden_states_is_pooled(vision_model, tmp_path):
    model, file = vision_model("ViT"), tmp_path / "model.onnx"
    network = transformers.AutoModel.from_pretrained(model, attn_implementation="eager")
    torch.onnx.export(network, (torch.zeros(2, 3, 224, 224),), str(file), opset_version=17, dynamo=False)
    assert_same_vectors(run(Embedding, model, FILES, options={"engine": file}), np.array(run(Embedding, model, FILES)))


def test_under_onnx_the_tower_for_text_stays_on_torch(vision_model):
    job = plan(Embedding, model := vision_model("CLIP", "Model"), {"backend": "onnx"})
    assert (job.backend, job.text_backend) == ("onnx", "packed")
    assert_same_vectors(Runner(job, Placement()).run(FILES).to_pylist(), np.array(run(Embedding, model, FILES)))


@pytest.mark.parametrize(
    ("task", "model", "keywords", "error", "message"),
    [
        (Classification, ("CLIP", "Model"), {}, ModelError, "Pass yours to zero_shot_udf"),
        (Classification, ("ViT", "Model"), {}, ModelError, "has no trained"),
        (Classification, ("ViT",), {"options": {"max_length": 9}}, OptionError, "are for text"),
        (ZeroShot, ("ViT",), {"labels": LABELS}, ModelError, "such as CLIP or SigLIP"),
        (ZeroShot, ("CLIP", "Model"), {"labels": LABELS, "multi_label": True}, OptionError, "only ranks labels"),
        (Embedding, ("ViT",), {"prompt": "query: "}, OptionError, "prompt is for text"),
        (Embedding, ("ViT",), {"dimensions": 33}, OptionError, "more than this model's 32"),
        (Embedding, ("ResNet",), {"pooling": "cls"}, OptionError, "must be 'mean' or 'max'"),
        (Embedding, ("CLIP", "Model"), {"pooling": "mean"}, OptionError, "Leave pooling out"),
    ],
)
def test_mistakes_are_refused_at_the_factory(vision_model, task, model, keywords, error, message):
    with pytest.raises(error, match=message):
        runner(task, vision_model(*model), **keywords)
