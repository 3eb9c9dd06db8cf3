"""Static embeddings, from sentence-transformers and from model2vec."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file
from sentence_transformers import SentenceTransformer, models

from sparkinfer import ModelError, OptionError, classification_udf, embedding_udf
from sparkinfer.runner import saving
from sparkinfer.spark.model_udf import as_udf
from tests import tiny
from tests.helpers import collected
from tests.mock_hub import serving
from tests.test_saving import results

TEXTS = [*tiny.SENTENCES, "The ☃ opens.", "☃", "shop" + " " * 4000 + "opens", "shop " * 5000 + "opens " * 3000]
TOKENIZER = tiny.wordpiece(types=False).backend_tokenizer
RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(TOKENIZER.get_vocab_size(), 8)).astype(np.float32)


def sentence_model(*later, **settings):
    return SentenceTransformer(modules=[models.StaticEmbedding(TOKENIZER, TABLE), *later], device="cpu", **settings)


def model2vec(folder, tensors, **config):
    save_file(tensors, folder / "model.safetensors")
    TOKENIZER.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": "model2vec", **config}))
    return folder


@pytest.mark.parametrize("later", [[], [models.Normalize()]])
def test_a_static_sentence_transformer_gives_its_vectors(later, tmp_path, monkeypatch):
    users = sentence_model(*later, prompts={"query": "Who wrote "}, default_prompt_name="query")
    users.save(str(tmp_path), create_model_card=False)
    with serving(tmp_path, monkeypatch):
        udfs = [embedding_udf(name) for name in (users, tmp_path, f"org/static{len(later)}")]
    expected = users.double().encode(TEXTS)  # Its float32 sum of 8,000 tokens is itself 1e-4 off.
    for udf in udfs:
        assert udf.model_info["backend"] == "static"
        np.testing.assert_allclose(results(udf, TEXTS), expected, atol=1e-4)


@pytest.mark.parametrize("shares_rows", [False, True])
def test_model2vec_reads_512_tokens_and_leaves_out_the_unknown(tmp_path, shares_rows):
    tensors, table = {"embeddings": TABLE.astype(np.float16)}, TABLE.astype(np.float16).astype(np.float32)
    if shares_rows:
        tensors |= {"mapping": RANDOM.integers(0, 9, len(TABLE)), "weights": RANDOM.random(len(TABLE))}
        table = table[tensors["mapping"]] * tensors["weights"][:, None]
    characters = 512 * int(np.median(list(map(len, TOKENIZER.get_vocab()))))
    rows = [TOKENIZER.encode(text[:characters], add_special_tokens=False).ids[:512] for text in TEXTS]
    sums = np.array([table[[i for i in row if i != TOKENIZER.token_to_id("[UNK]")]].sum(axis=0) for row in rows])
    expected = sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-9)
    udf = embedding_udf(model2vec(tmp_path, tensors, normalize=True))
    saving.save(udf.job, tmp_path / "saved", always_weights=True)
    (tmp_path / "saved/model/sparkinfer-purpose.json").unlink()  # As if another release had saved it.
    for again in (udf, as_udf(saving.load(tmp_path / "saved"))):
        np.testing.assert_allclose(results(again, TEXTS), expected, atol=1e-4)


def test_it_runs_through_spark_and_a_worker_needs_neither_torch_nor_transformers(spark):
    users = sentence_model()
    udf = embedding_udf(users)
    frame = spark.createDataFrame([(TEXTS[0],), (None,)], "text string").select(udf("text"))
    assert collected(frame) == [pytest.approx(users.encode(TEXTS[0]), abs=1e-5), None]
    script = (
        "import pickle, sys; from sparkinfer.backends.base import Placement; from sparkinfer.runner.runner import *\n"
        "Runner(pickle.load(sys.stdin.buffer), Placement()).run(['a'])\n"
        "print({'torch', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(udf.job)).strip() == b"set()"


def test_what_a_static_model_cannot_do_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"gives only vectors. Use embedding_udf"):
        classification_udf(sentence_model())
    with pytest.raises(ModelError, match="has Dense after its static embeddings"):
        embedding_udf(sentence_model(models.Dense(8, 4)))
    with pytest.raises(OptionError, match="not used for static embedding"):
        embedding_udf(sentence_model(), backend="onnx")
    with pytest.raises(ModelError, match="no dense table"):
        embedding_udf(model2vec(tmp_path, {"embeddings.data": TABLE}))


def test_a_static_model_takes_normalize_and_dimensions_but_only_its_own_pooling():
    unit, plain = sentence_model(models.Normalize()), sentence_model().encode(tiny.SENTENCES)[:, :4]
    cut = results(embedding_udf(unit, dimensions=4, pooling="mean"), tiny.SENTENCES)
    np.testing.assert_allclose(cut, plain / np.linalg.norm(plain, axis=1, keepdims=True), atol=1e-5)
    raw = results(embedding_udf(unit, dimensions=4, normalize=False), tiny.SENTENCES)
    np.testing.assert_allclose(raw, plain, atol=1e-5)
    with pytest.raises(OptionError, match="Leave pooling out"):
        embedding_udf(unit, pooling="cls")
