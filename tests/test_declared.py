"""A setting that a model, a tokenizer or a pipeline declares is honoured or refused."""

import shutil
from itertools import product

import numpy as np
import peft
import pytest
import sentence_transformers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from sparkinfer import (
    ModelError,
    OptionError,
    classification_udf,
    embedding_udf,
    generation_udf,
    ner_udf,
    pipeline_udf,
    question_answering_udf,
    rerank_udf,
    summarization_udf,
    translation_udf,
    zero_shot_udf,
)
from sparkinfer.models.json_files import read_json, update_json
from sparkinfer.runner import saving
from tests import tiny
from tests.helpers import assert_same_labels, generate, pipeline
from tests.test_embedding import saved
from tests.test_generation import causal, continuations
from tests.test_more_tasks import LABELS, LONG, NLI
from tests.test_saving import TEXTS, results
from tests.test_sources import HAS_OLD_PIPELINES, T5_TASKS

pytestmark = pytest.mark.versions


@pytest.fixture
def changed(tmp_path):
    """A copy of a model, with changes to some of its JSON files, which are named without their ending."""

    def change(model, **files):
        folder = shutil.copytree(model, tmp_path / str(len(list(tmp_path.iterdir()))))
        for name, changes in files.items():
            update_json(folder / f"{name}.json", changes)
        return folder

    return change


def with_adapter(folder, auto, **lora):
    """Saves a trained-looking adapter into `folder`, and gives the adapted network."""
    network = peft.get_peft_model(auto.from_pretrained(folder), peft.LoraConfig(r=2, **lora))
    tiny.randomize(network, 0.3).save_pretrained(folder)
    return network


@pytest.mark.parametrize("head", ["sequence", "masked"])
def test_an_adapter_beside_its_base_weights_is_applied(encoder, changed, head):
    """With a base that has no classifier, the adapter brings one."""
    folder = changed(encoder("bert", head))
    if head == "masked":
        transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)
    auto = transformers.AutoModelForSequenceClassification
    network = with_adapter(folder, auto, task_type="SEQ_CLS", target_modules=["query", "value"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.inference_mode():
        expected = [network(**tokenizer(text, return_tensors="pt")).logits.softmax(1).max().item() for text in TEXTS]
    udf = classification_udf(folder)
    assert udf.model_info["backend"] == "packed"
    np.testing.assert_allclose([row["score"] for row in results(udf)], expected, atol=1e-4)
    assert results(udf) != results(classification_udf(encoder("bert", "sequence")))


def test_an_adapter_changes_a_generator_and_one_for_another_task_is_refused(encoder, changed, tmp_path):
    folder = changed(causal(encoder, "llama"))
    network = with_adapter(folder, transformers.AutoModelForCausalLM, target_modules=["q_proj", "v_proj"])
    merged = changed(causal(encoder, "llama"))
    network.merge_and_unload().save_pretrained(merged)
    expected = continuations(merged, TEXTS, max_new_tokens=6)
    assert results(generation_udf(folder, max_new_tokens=6)) == expected
    assert expected != continuations(causal(encoder, "llama"), TEXTS, max_new_tokens=6)
    with pytest.raises(ModelError, match=r"adapter .* was trained on another model than LlamaModel"):
        embedding_udf(folder)


@pytest.mark.parametrize("prefixes_left", [3, 0])
def test_the_original_t5_gets_back_a_prefix_that_a_pipeline_took(translator, changed, prefixes_left):
    lost = list(T5_TASKS)[::-1][: 4 - prefixes_left] if not prefixes_left else ["translation_en_to_fr"]
    tasks = {name: {"num_beams": 2} if name in lost else task for name, task in T5_TASKS.items()}
    folder = changed(translator("t5"), config={"task_specific_params": tasks})
    for udf, task in ((translation_udf(folder, "en", "fr"), 2), (summarization_udf(folder), 0)):
        prefix = list(T5_TASKS.values())[task]["prefix"]
        assert results(udf, TEXTS[:2]) == generate(folder, [prefix + text for text in TEXTS[:2]], num_beams=2)


def test_any_other_t5_is_never_run_without_a_prefix_unasked(translator, changed):
    folder = changed(
        translator("t5"), config={"task_specific_params": {"translation_en_to_fr": {}, "summarization": {}}}
    )
    for factory in (translation_udf, summarization_udf):
        with pytest.raises(OptionError, match=r"has no prefix for .* Pass prefix="):
            factory(folder)
        assert results(factory(folder, prefix=""), TEXTS[:2]) == generate(folder, TEXTS[:2])


def test_the_prefix_in_a_configuration_applies(translator, changed):
    folder = changed(translator("t5"), config={"task_specific_params": None, "prefix": "to de: "})
    expected = generate(folder, [f"to de: {text}" for text in TEXTS[:2]], max_new_tokens=9)
    for factory in (translation_udf, summarization_udf, generation_udf):
        assert results(factory(folder, max_new_tokens=9), TEXTS[:2]) == expected


def test_a_prefix_goes_with_the_language_tokens_and_may_not_contradict_them(translator):
    m2m, texts = translator("m2m_100"), TEXTS[:2]
    for target in ("de", "cs"):
        expected = generate(m2m, [f"Who: {text}" for text in texts], "en", forced_bos_token_id=f"__{target}__")
        assert results(translation_udf(m2m, "en", target, prefix="Who: "), texts) == expected
    marian = translator("marian", targets=("fra", "por"))
    expected = generate(marian, [f">>por<< Who: {text}" for text in texts])
    assert results(translation_udf(marian, "en", "pt", prefix="Who: "), texts) == expected
    assert results(translation_udf(marian, prefix=">>por<< Who: "), texts) == expected
    german = transformers.AutoTokenizer.from_pretrained(m2m).get_lang_id("de")
    for model, arguments, message in [
        (m2m, {"prefix": "to French: "}, "Pass target_lang"),
        (m2m, {"target_lang": "fr", "forced_bos_token_id": german}, "names another language than 'fr'"),
        (marian, {"target_lang": "fr", "prefix": ">>por<< "}, "asks this model for 'por', not for 'fr'"),
        (translator("t5"), {"target_lang": "fr", "prefix": "en to de: "}, "translation_en_to_de, not for 'fr'"),
    ]:
        with pytest.raises(OptionError, match=message):
            translation_udf(model, **arguments)


def test_a_tokenizer_that_cuts_from_the_left_keeps_the_end(encoder, changed):
    left, texts = {"truncation_side": "left"}, [LONG, TEXTS[0]]
    model = changed(encoder("bert", "sequence", labels=NLI), tokenizer_config=left)
    users = pipeline("text-classification", model, truncation=True)
    assert_same_labels(results(classification_udf(model, long_text="truncate"), texts), users(texts))
    pairs = [{"text": TEXTS[0], "text_pair": LONG}]
    assert_same_labels(results(classification_udf(users), TEXTS[:1], [LONG]), users(pairs))
    expected = pipeline("zero-shot-classification", model)(LONG, LABELS)["scores"][0]
    assert results(zero_shot_udf(model, LABELS, long_text="truncate"), [LONG])[0]["score"] == pytest.approx(
        expected, abs=1e-4
    )

    users = SentenceTransformer(str(encoder("bert", "embedding")), device="cpu")
    from_the_right = users.encode(texts)
    users.tokenizer.truncation_side = "left"
    assert not np.allclose(users.encode(texts), from_the_right, atol=1e-3)
    ours = results(embedding_udf(users, "Who: "), texts)
    np.testing.assert_allclose(ours, users.encode(texts, prompt="Who: "), atol=1e-4)
    with pytest.raises(OptionError, match="truncation_side='left'"):
        ner_udf(changed(encoder("bert", "token"), tokenizer_config=left), long_text="truncate")


def test_a_tokenizer_that_splits_special_tokens_does(encoder, changed):
    model = changed(encoder("bert", "sequence"), tokenizer_config={"split_special_tokens": True})
    texts = ["Good [SEP] shop."]
    assert_same_labels(results(classification_udf(model), texts), pipeline("text-classification", model)(texts))


def test_limits_under_text_config_apply(tmp_path):
    tokenizer = tiny.roberta_style("bytes")
    tokenizer.model_max_length = int(1e30)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048, "num_key_value_heads": 1, "head_dim": 8}
    vision = {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=shape | text, vision_config=shape | vision, mm_tokens_per_image=4)
    tiny.randomize(transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    task = generation_udf(tmp_path, max_new_tokens=4).job.task()
    assert task.window == 2044
    assert not task.encode([[" ".join([LONG] * 2)]]).cut.any()
    assert task.spec.config["vocab_size"] == len(tokenizer)


def test_a_models_stop_strings_end_its_text(encoder, changed):
    model = causal(encoder, "gpt2")
    whole = continuations(model, TEXTS[:1], max_new_tokens=12)[0]
    stop = next(character for character in whole if character.isascii() and character.isalpha())
    ours = results(generation_udf(changed(model, generation_config={"stop_strings": [stop]}), max_new_tokens=12))[0]
    assert stop in ours
    assert whole.startswith(ours)
    assert len(ours) < len(whole)


def test_what_was_passed_wins_over_the_pipeline_even_where_it_is_the_default(encoder):
    tagger = pipeline("ner", encoder("bert", "token"), aggregation_strategy="simple")
    assert results(ner_udf(tagger, aggregation="first")) == results(ner_udf(encoder("bert", "token")))
    assert results(ner_udf(tagger, aggregation="first")) != results(ner_udf(tagger))
    classifier = pipeline("text-classification", encoder("bert", "sequence"), top_k=2)
    assert "scores" not in results(classification_udf(classifier, top_k=None))[0]


@pytest.mark.parametrize(
    "setting",
    [
        {"num_return_sequences": 2, "do_sample": True},
        {"return_full_text": True},
        {"handle_long_generation": "hole"},
        {"exponential_decay_length_penalty": (2, 1.5)},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_pipelines_setting_that_we_lack_is_refused(encoder, setting):
    name = next(iter(setting)).replace("return_full_text", "return_type")
    with pytest.raises(OptionError, match=f"setting {name}=.* has no counterpart in generation"):
        generation_udf(pipeline("text-generation", causal(encoder, "gpt2"), **setting))


def test_a_pipelines_prefix_and_sampling_carry_over(encoder):
    model = causal(encoder, "gpt2")
    users = pipeline("text-generation", model, prefix="Who: ", max_new_tokens=5, do_sample=False)
    assert results(generation_udf(users)) == continuations(model, [f"Who: {t}" for t in TEXTS], max_new_tokens=5)
    for temperature in (2.0, 0.7):  # The second is also the default of some versions.
        sampling = pipeline("text-generation", model, do_sample=True, temperature=temperature, max_new_tokens=5)
        assert len(set(results(generation_udf(sampling), ["Good."] * 8))) > 4


def test_a_sampling_setting_that_would_do_nothing_is_refused(encoder):
    with pytest.raises(OptionError, match="temperature has no effect without sampling"):
        generation_udf(causal(encoder, "gpt2"), temperature=1.2)


def test_a_pipeline_with_steps_of_its_own_is_refused(encoder):
    class Shouting(transformers.TextClassificationPipeline):
        def preprocess(self, text):
            return super().preprocess(text.upper())

    model = encoder("bert", "sequence")
    with pytest.raises(OptionError, match="Shouting has its own preprocess"):
        classification_udf(pipeline("text-classification", model, pipeline_class=Shouting))
    with pytest.raises(OptionError, match="is_split_into_words=True has no counterpart"):
        pipeline_udf("ner", encoder("bert", "token"), parameters={"is_split_into_words": True})


if HAS_OLD_PIPELINES:

    @pytest.mark.parametrize(
        "settings", [{}, {"max_length": 6}, {"num_beams": 3, "clean_up_tokenization_spaces": True}]
    )
    def test_a_text_to_text_pipeline_searches_as_it_does(translator, settings):
        users = pipeline("text2text-generation", translator("t5"), **settings)
        length = {} if "max_length" in settings else {"max_new_tokens": 15}
        ours = results(generation_udf(users, backend="transformers", **length))
        assert ours == [users(text)[0]["generated_text"] for text in TEXTS]

    def test_an_answer_may_be_empty_as_in_the_pipeline(encoder):
        users = pipeline("question-answering", encoder("bert", "span"), handle_impossible_answer=True)
        questions, contexts = zip(*product(["a ?", "Who ?", "! ,"], ["a", "A", ".", "; a", "& ( ,"]), strict=True)
        expected = [users(question=q, context=c)["answer"] for q, c in zip(questions, contexts, strict=True)]
        assert 0 < expected.count("") < len(expected)
        assert [row["answer"] for row in results(question_answering_udf(users), questions, contexts)] == expected

    def test_a_fine_tuned_t5_keeps_its_own_prefix_through_a_pipeline(translator):
        users = pipeline("translation_fr_to_de", translator("t5"))
        assert results(translation_udf(users), TEXTS[:2]) == [users(t)[0]["translation_text"] for t in TEXTS[:2]]


@pytest.fixture
def sentence_model(encoder, tmp_path):
    return saved(tmp_path / "sentences", encoder("roberta", "embedding"))


@pytest.mark.parametrize(
    "overrides",
    [
        {"config_args": {"hidden_act": "relu"}},
        {"tokenizer_args": {"truncation_side": "left"}},
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_sentence_transformers_overrides_apply(sentence_model, changed, overrides):
    model = changed(sentence_model, sentence_bert_config=overrides)
    expected = SentenceTransformer(str(model), device="cpu").encode(TEXTS)
    assert not np.allclose(expected, results(embedding_udf(sentence_model)), atol=1e-3)
    np.testing.assert_allclose(results(embedding_udf(model)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("declared", "named"),
    [
        ({"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens=False"),
        (
            {"modality_config": {"text": {"method": "forward", "method_output_name": "pooler_output"}}},
            "modality_config",
        ),
        ({"model_args": {"output_hidden_states": True}}, "model_args.output_hidden_states"),
        ({"transformer_task": "fill-mask"}, "transformer_task='fill-mask'"),
        ({"query_length": 8}, "query_length"),
        ({"from_a_later_version": 1}, "from_a_later_version"),
    ],
)
def test_sentence_transformers_settings_that_we_lack_are_refused(sentence_model, changed, declared, named):
    with pytest.raises(ModelError, match=f"settings include .*{named}, which sparkinfer cannot honour"):
        embedding_udf(changed(sentence_model, sentence_bert_config=declared))


def test_a_saved_job_opens_although_its_call_would_now_be_refused(sentence_model, tmp_path):
    saving.save(embedding_udf(sentence_model, "query: ").job, tmp_path / "job", always_weights=True)
    options = read_json(tmp_path / "job" / "job.json")["options"]
    update_json(tmp_path / "job" / "job.json", {"options": options | {"prompt": "asked"}})
    assert saving.load(tmp_path / "job").task().prompt == "asked"


if sentence_transformers.__version__ >= "6":

    @pytest.mark.parametrize("prompt", [None, "Who?"])
    @pytest.mark.parametrize(
        "processing", [{}, {"text": {"max_length": 40}, "chat_template": {"add_generation_prompt": True}}]
    )
    def test_a_model_that_embeds_messages_gets_its_chat_template(encoder, changed, tmp_path, prompt, processing):
        template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        template += "{% if add_generation_prompt %}<s>:{% endif %}"
        base = changed(causal(encoder, "llama"), tokenizer_config={"chat_template": template})
        users = SentenceTransformer(str(base), device="cpu")
        users[0].processing_kwargs = processing
        users.save(str(tmp_path / "saved"), create_model_card=False)
        assert "message" in read_json(tmp_path / "saved" / "sentence_bert_config.json")["modality_config"]
        ours = results(embedding_udf(tmp_path / "saved", prompt), [*TEXTS, LONG])
        np.testing.assert_allclose(ours, users.encode([*TEXTS, LONG], prompt=prompt), atol=1e-4)

    def test_a_rerankers_default_prompt_applies(encoder):
        prompts = {"prompts": {"query": "Who: "}, "default_prompt_name": "query"}
        users = CrossEncoder(str(encoder("bert", "sequence", labels=["relevance"])), device="cpu", **prompts)
        expected = users.predict(list(zip(TEXTS, TEXTS[::-1], strict=True)))
        np.testing.assert_allclose(results(rerank_udf(users), TEXTS, TEXTS[::-1]), expected, atol=1e-5)
