"""Mistakes fail on the driver, at the factory call."""

import shutil

import pytest

from sparkinfer import ModelError, OptionError, classification_udf, translation_udf


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batchsize": 8}, "Unknown option 'batchsize'. Did you mean 'batch_size'"),
        ({"num_beams": 2}, "Unknown option 'num_beams'"),
        ({"batch_size": 0}, "batch_size must be a whole number above 0"),
        ({"batch_size": "8"}, "batch_size must be int or None, not '8'"),
        ({"top_k": True}, "top_k must be a whole number"),
        ({"precision": "half"}, "precision must be 'auto' or 'fast'"),
        ({"device": "cuda"}, "device must be int or 'auto' or 'cpu'"),
        ({"device": -2}, "is no device"),
        ({"max_length": 2}, "leaves no room for text"),
        ({"revision": "v2"}, "revision applies to Hub models"),
        ({"backend": "ctranslate2"}, "not used for sequence classification"),
        ({"token": b"hf_secret"}, "not of type bytes"),
    ],
)
def test_a_bad_option_is_named(encoder, options, message):
    with pytest.raises(OptionError, match=message):
        classification_udf(encoder("bert", "sequence"), **options)


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("config.json", "no config.json"),
        ("model.safetensors", "Cannot load"),
        ("tokenizer*", "tokenizer|Cannot load"),
    ],
)
def test_an_incomplete_folder_is_named(encoder, tmp_path, removed, message):
    shutil.copytree(encoder("bert", "sequence"), tmp_path / "m", ignore=shutil.ignore_patterns(removed))
    with pytest.raises(ModelError, match=message):
        classification_udf(tmp_path / "m")


def test_a_missing_folder_and_the_wrong_kind_of_model_are_named(encoder, tmp_path):
    with pytest.raises(ModelError, match="neither a folder on the driver nor a Hub name"):
        classification_udf(tmp_path / "nothing")
    with pytest.raises(ModelError, match="no trained text generation head"):
        translation_udf(encoder("bert", "sequence"), "en", "de")


def test_the_choice_of_backend_is_logged_with_its_reason(encoder, caplog):
    with caplog.at_level("INFO", "sparkinfer"):
        classification_udf(encoder("ernie", "sequence"))
    assert "transformers backend, because the packed backend does not know the ernie" in caplog.text
