"""SetFit's folders: a sentence-transformers body, and a scikit-learn head that joblib has pickled."""

import pickle
import shutil
from pathlib import Path

import joblib
import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

from sparkinfer import ModelError, classification_udf, embedding_udf
from sparkinfer.models.json_files import update_json
from sparkinfer.runner import saving
from sparkinfer.spark.model_udf import as_udf
from tests.helpers import assert_same_labels
from tests.test_embedding import saved
from tests.test_saving import results
from tests.tiny import SENTENCES

TEXTS = [SENTENCES[i] for i in (0, 4, 6, 9, 11)]
NAMES = ["billing", "délai", "other"]


@pytest.fixture(scope="module")
def body(encoder, tmp_path_factory):
    return saved(tmp_path_factory.mktemp("body"), encoder("bert", "embedding"))


@pytest.fixture
def folder(body, tmp_path):
    return shutil.copytree(body, tmp_path / "setfit")


@pytest.mark.parametrize(
    ("classes", "settings"),
    [
        ([0, 1], {}),
        ([0, 1, 2], {"labels": NAMES, "normalize_embeddings": True}),
        (NAMES, {"labels": NAMES[::-1]}),
        (np.array(NAMES, object), {}),
    ],
)
def test_a_logistic_head_gives_its_labels_and_probabilities(folder, tmp_path, classes, settings):
    normalizes = settings.get("normalize_embeddings", False)
    vectors = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, normalize_embeddings=normalizes)
    head = LogisticRegression(C=100).fit(vectors, np.resize(classes, len(TEXTS)))
    joblib.dump(head, folder / "model_head.pkl")
    update_json(folder / "config_setfit.json", settings)
    labels = [NAMES[label] if normalizes else str(label) for label in head.predict(vectors)]
    scores = head.predict_proba(vectors).max(axis=1)
    udf = classification_udf(folder)
    saving.save(udf.job, tmp_path / "saved", always_weights=True)
    (tmp_path / "saved/model/sparkinfer-purpose.json").unlink()  # As if another release had saved it.
    for again in (udf, as_udf(saving.load(tmp_path / "saved"))):
        assert_same_labels(
            results(again, TEXTS), [{"label": a, "score": b} for a, b in zip(labels, scores, strict=True)]
        )


def test_another_head_is_named_and_the_body_still_gives_vectors(folder):
    vectors = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    joblib.dump(SVC().fit(vectors, [0, 1, 0, 1, 0]), folder / "model_head.pkl")
    with pytest.raises(ModelError, match=r"SetFit model whose head is a SVC.* embedding_udf"):
        classification_udf(folder)
    np.testing.assert_allclose(results(embedding_udf(folder), TEXTS), vectors, atol=1e-4)


def test_nothing_that_the_head_names_is_called(folder, tmp_path):
    class Touching:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for content in (pickle.dumps(Touching()), b"no pickle", b""):
        (folder / "model_head.pkl").write_bytes(content)
        with pytest.raises(ModelError, match="is a SetFit model"):
            classification_udf(folder)
    assert not (tmp_path / "ran").exists()
