"""Models that transformers 5 saved give its answers on version 4 too, or an error that names both versions."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import transformers

from sparkinfer import ModelError, classification_udf, generation_udf
from sparkinfer.models.json_files import update_json
from tests.helpers import assert_same_labels
from tests.test_saving import results

pytestmark = pytest.mark.versions

BOTH_VERSIONS = rf"saved by transformers 5\.\d+.*, and {re.escape(transformers.__version__)} is installed"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("newer")
    with tarfile.open(Path(__file__).with_name("newer") / "transformers5.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder, json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("family", ["llama", "mistral", "t5"])
def test_a_generator_writes_the_same_text(saved, family):
    folder, expected = saved
    assert results(generation_udf(folder / family, max_new_tokens=8)) == expected[family]


def test_an_encoder_with_two_kinds_of_rotation_gives_the_same_scores(saved):
    folder, expected = saved
    assert_same_labels(results(classification_udf(folder / "modernbert")), expected["modernbert"])


if transformers.__version__ < "5":

    def test_a_setting_that_would_be_passed_over_is_refused(saved):
        with pytest.raises(ModelError, match=f"sets rope_parameters.*{BOTH_VERSIONS}"):
            generation_udf(saved[0] / "gpt_neox")

    @pytest.mark.parametrize(
        ("file", "change"),
        [("config", {"model_type": "invented_later"}), ("tokenizer_config", {"tokenizer_class": "LlamaTokenizer"})],
    )
    def test_any_other_difference_names_both_versions(saved, tmp_path, file, change):
        folder = shutil.copytree(saved[0] / "llama", tmp_path / "model")
        update_json(folder / f"{file}.json", change)
        with pytest.raises(ModelError, match=BOTH_VERSIONS):
            generation_udf(folder)
