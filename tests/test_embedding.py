import json

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer, models

from sparkinfer import EngineError, ModelError, OptionError, embedding_udf, export_onnx
from sparkinfer.tasks.embedding import Embedding
from tests.helpers import MINILM, run, runner
from tests.tiny import SENTENCES, users_onnx

TEXTS = [*SENTENCES, " ".join(SENTENCES * 3)]


def saved(folder, base, mode="mean", after=(), include_prompt=True, **keywords):
    modules = [
        models.Transformer(str(base), max_seq_length=24),
        models.Pooling(32, pooling_mode=mode, include_prompt=include_prompt),
        *after,
    ]
    SentenceTransformer(modules=modules, device="cpu", **keywords).save(str(folder), create_model_card=False)
    return folder


def assert_matches(model, backend="auto", on="packed", reference=None, **arguments):
    expected = SentenceTransformer(str(model), device="cpu").encode(TEXTS, **(reference or arguments))
    ours = run(Embedding, model, TEXTS, options={"backend": backend}, on=on, **arguments)
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize("mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_each_pooling_matches_on_both_backends(encoder, tmp_path, mode):
    model = saved(tmp_path, encoder("bert", "embedding"), mode)
    assert_matches(model)
    assert_matches(model, "transformers", on="transformers")


def test_dense_layers_and_normalisation_apply_in_order(encoder, tmp_path):
    last = models.Dense(16, 8, bias=False, activation_function=torch.nn.Identity())
    after = [models.Dense(32, 16), models.Normalize(), last]
    assert_matches(saved(tmp_path, encoder("xlm-roberta", "embedding"), "cls", after))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts_apply_by_default_by_name_and_as_text(encoder, tmp_path, include_prompt):
    prompts = {"prompts": {"query": "Who: ", "passage": "The letter: "}, "default_prompt_name": "query"}
    model = saved(tmp_path, encoder("bert", "embedding"), include_prompt=include_prompt, **prompts)
    assert_matches(model)
    assert_matches(model, prompt="passage", reference={"prompt_name": "passage"})
    assert_matches(model, prompt="Bring: ")


@pytest.mark.parametrize(
    ("family", "backend"), [("distilbert", "packed"), ("mpnet", "packed"), ("ernie", "transformers")]
)
def test_a_plain_encoder_is_mean_pooled(encoder, family, backend):
    assert_matches(encoder(family, "masked", pad_token_id=int(family == "mpnet")), on=backend)


def test_a_real_model_matches_and_counts_what_it_cuts(hub):
    assert_matches(hub(MINILM))
    ours = runner(Embedding, hub(MINILM))
    ours.run(TEXTS)
    assert ours.counters.cuts == 1


def test_windows_are_averaged_when_asked_for(hub):
    ours = runner(Embedding, hub(MINILM), {"long_text": "window", "max_length": 8})
    halves = ["the shop opens at nine .", "dogs must stay outside ."]
    whole, first, second = np.array(ours.run([" ".join(halves), *halves]).to_pylist())
    mean = 6 * first + 5 * second
    np.testing.assert_allclose(whole, mean / np.linalg.norm(mean), atol=1e-5)
    assert ours.counters.cuts == 0


def test_a_module_that_we_cannot_run_is_refused(encoder, tmp_path):
    model = saved(tmp_path, encoder("bert", "embedding"))
    modules = json.loads((model / "modules.json").read_text())
    (model / "modules.json").write_text(json.dumps([*modules, {"type": "custom.Rotate", "path": "2_Rotate"}]))
    with pytest.raises(ModelError, match=r"custom\.Rotate"):
        runner(Embedding, model)


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "bert"])
@pytest.mark.parametrize("prompt", ["Who: ", "Who:", "Who\n"])
def test_windows_leave_short_rows_as_they_are_and_each_has_the_prompt(encoder, family, prompt):
    model = encoder(family, "embedding")
    cut, windowed = (runner(Embedding, model, {"long_text": how}, prompt=prompt) for how in ("truncate", "window"))
    assert windowed.run(SENTENCES[:2]) == cut.run(SENTENCES[:2])
    whole = windowed.task.model.tokenizer.encode([prompt + TEXTS[-1]]).ids.tolist()
    size = windowed.task.frame[0]
    windows = [ids[1:-1] for ids in windowed.task.encode([TEXTS[-1:]]).sequences.tolist()]
    assert {tuple(ids[:size]) for ids in windows} == {tuple(whole[:size])}
    assert [i for ids in windows for i in ids[size:]] == whole[size:]


@pytest.mark.parametrize("word", ["asked", "search_query", "retrieval.query"])
def test_a_bare_word_that_names_no_prompt_is_refused(encoder, word):
    with pytest.raises(OptionError, match=f"which declares none.* as in prompt='{word}: '"):
        runner(Embedding, encoder("bert", "embedding"), prompt=word)


@pytest.mark.parametrize("backend", ["packed", "transformers", "onnx"])
def test_pooling_and_normalize_replace_what_the_model_declares(encoder, tmp_path, backend):
    base, dense = encoder("bert", "embedding"), models.Dense(32, 16)
    same = {"include_prompt": False, "prompts": {"query": "Who: "}, "default_prompt_name": "query"}
    declared = saved(tmp_path / "declared", base, "mean", [dense, models.Normalize()], **same)
    oracle = SentenceTransformer(str(saved(tmp_path / "other", base, "max", [dense], **same)), device="cpu")
    assert_matches(declared, backend, on=backend)  # It stays loaded and exported, and must not serve for the other.
    ours = run(Embedding, declared, TEXTS, options={"backend": backend}, pooling="max", normalize=False)
    np.testing.assert_allclose(ours, oracle.encode(TEXTS), atol=1e-4)


@pytest.mark.parametrize(("declared", "chosen"), [("cls", "mean"), ("mean", "cls"), ("cls", "lasttoken")])
def test_pooling_may_read_other_tokens_than_the_model_does(encoder, tmp_path, declared, chosen):
    model, oracle = (saved(tmp_path / mode, encoder("bert", "embedding"), mode) for mode in (declared, chosen))
    expected = SentenceTransformer(str(oracle), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(run(Embedding, model, TEXTS, pooling=chosen), expected, atol=1e-4)


def test_vectors_are_normalised_after_the_cut(encoder, tmp_path):
    plain = saved(tmp_path / "plain", encoder("bert", "embedding"))
    unit = saved(tmp_path / "unit", encoder("bert", "embedding"), after=[models.Normalize()])
    declared = unit / "config_sentence_transformers.json"
    declared.write_text(json.dumps(json.loads(declared.read_text()) | {"truncate_dim": 16}))
    for model, arguments, size, normalizes in [
        (plain, {"dimensions": 8}, 8, False),
        (plain, {"dimensions": 8, "normalize": True}, 8, True),
        (unit, {"dimensions": 8}, 8, True),
        (unit, {"dimensions": 32}, 32, True),
        (unit, {"normalize": True}, 16, True),
        (unit, {}, 16, False),
    ]:
        oracle = SentenceTransformer(str(model), device="cpu", truncate_dim=size)
        expected = oracle.encode(TEXTS, normalize_embeddings=normalizes)
        np.testing.assert_allclose(run(Embedding, model, TEXTS, **arguments), expected, atol=1e-4)
    whole = np.array(run(Embedding, plain, TEXTS, options={"long_text": "window"}))[:, :8]
    raw = run(Embedding, unit, TEXTS, options={"long_text": "window"}, dimensions=8, normalize=False)
    np.testing.assert_allclose(raw, whole, atol=1e-5)
    scaled = run(Embedding, plain, TEXTS, options={"long_text": "window"}, dimensions=8, normalize=True)
    np.testing.assert_allclose(scaled, whole / np.linalg.norm(whole, axis=1, keepdims=True), atol=1e-5)


def test_vector_options_that_cannot_apply_are_refused_on_the_driver(encoder, tmp_path):
    model = saved(tmp_path, encoder("bert", "embedding"), after=[models.Dense(64, 16)])
    (model / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": ["cls", "mean"]}))
    for arguments, message in [
        ({"dimensions": 17}, "more than this model's 16"),
        ({"dimensions": 0}, "above 0"),
        ({"normalize": "yes"}, "normalize must be bool"),
        ({"pooling": "last"}, "'lasttoken'"),
        ({"pooling": "cls"}, "reads cls and mean pooling side by side"),
    ]:
        with pytest.raises(OptionError, match=message):
            embedding_udf(model, **arguments)


def test_a_users_engine_follows_pooling_only_if_it_ends_at_the_hidden_states(encoder, tmp_path):
    model = encoder("distilbert", "embedding")
    ours = run(Embedding, model, TEXTS, options={"engine": users_onnx(tmp_path, model, "embedding")}, pooling="cls")
    np.testing.assert_allclose(ours, run(Embedding, model, TEXTS, pooling="cls"), atol=1e-4)
    with pytest.raises(EngineError, match="cannot follow pooling="):
        run(Embedding, model, TEXTS, options={"engine": export_onnx(model, tmp_path / "mean.onnx")}, pooling="cls")
