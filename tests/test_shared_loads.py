"""UDFs that ask different things of one model share its loaded weights."""

import shutil

import numpy as np
import pytest
import transformers
from sentence_transformers import SentenceTransformer

from sparkinfer import metrics, pipeline_udf, translation_udf
from sparkinfer.backends.base import Placement
from sparkinfer.runner.runner import Runner
from sparkinfer.tasks.embedding import Embedding
from tests.helpers import collected, generate, pipeline, runner, unload_all
from tests.tiny import SENTENCES

TEXTS = SENTENCES[:2]


@pytest.mark.parametrize("backend", ["packed", "ctranslate2", "transformers"])
def test_a_model_with_four_target_languages_loads_once_a_worker(spark, translator, tmp_path, monkeypatch, backend):
    monkeypatch.setitem(spark.sparkContext.environment, "POOL", "of one")  # Earlier tests may have left several idle.
    model = shutil.copytree(translator("m2m_100"), tmp_path / "model")  # One that no earlier test has loaded.
    targets = ["ar", "cs", "da", "de"]
    udfs = [translation_udf(model, source_lang="en", target_lang=target, backend=backend) for target in targets]
    expected = [generate(model, TEXTS, "en", forced_bos_token_id=f"__{target}__") for target in targets]
    assert len(set(map(tuple, expected))) == len(targets)

    frame = spark.createDataFrame([(text,) for text in TEXTS], "text string")
    for _ in range(3):
        assert [collected(frame.select(udf("text"))) for udf in udfs] == expected
    assert sum(metrics(udf).model_loads for udf in udfs) == 1
    assert all(metrics(udf).backends == {backend} for udf in udfs)


@pytest.mark.parametrize("backend", ["packed", "transformers"])
def test_udfs_that_differ_in_max_length_or_prompt_share_a_load(encoder, tmp_path, backend):
    reference = SentenceTransformer(str(encoder("bert", "embedding")), device="cpu")
    reference.set_pooling_include_prompt(False)  # So the model has to be told of each prompt.
    reference.save(str(tmp_path))
    cases = [(64, None), (8, None), (64, "Who wrote: "), (12, "Good: ")]
    runners = [
        runner(Embedding, tmp_path, {"backend": backend, "max_length": length}, prompt=prompt)
        for length, prompt in cases
    ]
    for ours, (length, prompt) in [*zip(runners, cases, strict=True)] * 2:
        reference.max_seq_length = length
        np.testing.assert_allclose(ours.run(TEXTS).to_pylist(), reference.encode(TEXTS, prompt=prompt), atol=1e-5)
    assert sum(ours.counters.model_loads for ours in runners) == 1
    unload_all()


def test_pipelines_that_differ_in_their_parameters_share_a_load(encoder, tmp_path):
    model = shutil.copytree(encoder("bert", "masked"), tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(model, mask_token="[UNK]").save_pretrained(model)
    reference, text = pipeline("fill-mask", model), "The [UNK] opens."
    cases = [{"top_k": 2}, {}, {"targets": ["The", "Who"]}, {"top_k": 7}]
    runners = [Runner(pipeline_udf("fill-mask", model, parameters=given).job, Placement()) for given in cases]
    for ours, parameters in [*zip(runners, cases, strict=True)] * 2:
        (found,) = ours.run([text]).to_pylist()
        assert [item["token"] for item in found] == [item["token"] for item in reference(text, **parameters)]
    assert sum(ours.counters.model_loads for ours in runners) == 1
    unload_all()
