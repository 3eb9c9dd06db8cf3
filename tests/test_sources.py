"""Every way to name a model, against every task. The oracle is the user's own pipeline.

transformers 5 has no pipeline for translation, summaries or answers. There the oracle is the pipeline's rule spelt
out, and the ways that start from a pipeline do not exist.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import mlflow
import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import sparkinfer
from sparkinfer import pipeline_udf, summarization_udf, translation_udf
from sparkinfer.ml import InferenceTransformer
from sparkinfer.mlflow import log_model
from sparkinfer.models.json_files import update_json
from tests import mock_hub
from tests.helpers import T5, generate, pipeline
from tests.test_embedding import saved
from tests.test_generation import causal
from tests.test_more_tasks import LABELS, NLI, answer
from tests.test_saving import results, rounded
from tests.tiny import SENTENCES

pytestmark = pytest.mark.versions

HAS_OLD_PIPELINES = hasattr(transformers, "TranslationPipeline")
TEXTS = [SENTENCES[0], SENTENCES[1], SENTENCES[6]]
T5_TASKS = {
    "summarization": {"prefix": "summarize: ", "num_beams": 2},
    "translation_en_to_de": {"prefix": "translate English to German: ", "num_beams": 2},
    "translation_en_to_fr": {"prefix": "translate English to French: ", "num_beams": 2},
    "translation_en_to_ro": {"prefix": "translate English to Romanian: ", "num_beams": 2},
}


@dataclass
class Case:
    factory: Callable
    task: str | None
    """transformers' name for it. None where the user's object is from sentence-transformers."""
    auto_class: str
    oracle: Callable
    """From the user's object, or from the folder if there is none, to the results."""
    settings: dict = field(default_factory=dict)
    """What the user's pipeline is made with."""
    arguments: dict = field(default_factory=dict)
    """The same, as the factory's arguments."""
    columns: tuple = (TEXTS,)
    view: Callable = lambda result: result


def of_t5(key, prefix):
    if HAS_OLD_PIPELINES:
        return lambda users: [users(text)[0][key] for text in TEXTS]
    return lambda folder: generate(folder, [prefix + text for text in TEXTS], num_beams=2)


def answers(users):
    if not HAS_OLD_PIPELINES:
        autos = (transformers.AutoTokenizer, transformers.AutoModelForQuestionAnswering)
        return [answer(*(auto.from_pretrained(users) for auto in autos), "a ?", text)[1:] for text in TEXTS]
    if transformers.__version__ < "4.57":  # Its pipeline does not yet add up the scores of equal answers.
        return [answer(users.tokenizer, users.model, "a ?", text)[1:] for text in TEXTS]
    return [[(row := users(question="a ?", context=text))["start"], row["end"]] for text in TEXTS]


def entities(row):
    return [[e["entity_group"], e["start"], e["end"], float(e["score"])] for e in row]


def masked(users):
    def mask(text):
        for entity in reversed(users(text)):
            text = f"{text[: entity['start']]}[{entity['entity_group']}]{text[entity['end'] :]}"
        return text

    return [mask(text) for text in REDACTED]


REDACTED = ["a , ! a", "? a ; a ."]
GENERATING = {"max_new_tokens": 6, "repetition_penalty": 1.5, "do_sample": False}
CASES = {
    "translation": Case(
        translation_udf,
        "translation_en_to_fr",
        "AutoModelForSeq2SeqLM",
        of_t5("translation_text", "translate English to French: "),
        arguments={"source_lang": "en", "target_lang": "fr"},
    ),
    "summarization": Case(
        summarization_udf, "summarization", "AutoModelForSeq2SeqLM", of_t5("summary_text", "summarize: ")
    ),
    "generation": Case(
        sparkinfer.generation_udf,
        "text-generation",
        "AutoModelForCausalLM",
        lambda users: [users(text, return_full_text=False)[0]["generated_text"] for text in TEXTS],
        GENERATING,
        GENERATING,
    ),
    "ner": Case(
        sparkinfer.ner_udf,
        "token-classification",
        "AutoModelForTokenClassification",
        lambda users: list(map(entities, users(TEXTS))),
        {"aggregation_strategy": "simple", "ignore_labels": ["O", "LOC"]},
        {"aggregation": "simple", "ignore_labels": ["O", "LOC"]},
        view=entities,
    ),
    "redaction": Case(
        sparkinfer.redaction_udf,
        "token-classification",
        "AutoModelForTokenClassification",
        masked,
        {"aggregation_strategy": "simple"},
        columns=(REDACTED,),
    ),
    "classification": Case(
        sparkinfer.classification_udf,
        "text-classification",
        "AutoModelForSequenceClassification",
        lambda users: users(TEXTS),
        {"top_k": 2},
        {"top_k": 2},
        view=lambda result: result["scores"],
    ),
    "zero_shot": Case(
        sparkinfer.zero_shot_udf,
        "zero-shot-classification",
        "AutoModelForSequenceClassification",
        lambda users: [{"label": row["labels"][0], "score": row["scores"][0]} for row in users(TEXTS)],
        {"candidate_labels": LABELS, "hypothesis_template": "It is {}!"},
        {"labels": LABELS, "hypothesis_template": "It is {}!"},
    ),
    "question_answering": Case(
        sparkinfer.question_answering_udf,
        "question-answering",
        "AutoModelForQuestionAnswering",
        answers,
        columns=(["a ?"] * len(TEXTS), TEXTS),
        view=lambda result: [result["start"], result["end"]],
    ),
    "fill_mask": Case(
        lambda model, **options: pipeline_udf("fill-mask", model, **options),
        "fill-mask",
        "AutoModelForMaskedLM",
        lambda users: [users("The [UNK] opens.")],
        {"top_k": 2},
        {"parameters": {"top_k": 2}},
        columns=(["The [UNK] opens."],),
    ),
    "embedding": Case(sparkinfer.embedding_udf, None, "AutoModel", lambda users: users.encode(TEXTS).tolist()),
    "rerank": Case(
        sparkinfer.rerank_udf,
        None,
        "AutoModelForSequenceClassification",
        lambda users: users.predict(list(zip(TEXTS, TEXTS[::-1], strict=True))).tolist(),
        columns=(TEXTS, TEXTS[::-1]),
    ),
    "chunk": Case(
        sparkinfer.chunk_udf,
        "text-classification",
        "AutoModelForSequenceClassification",
        lambda users: [[len(users.tokenizer(text).input_ids) for text in ("a , a .", "A ; a !")]],
        arguments={"max_tokens": 7},
        columns=(["a , a . A ; a !"],),
        view=lambda chunks: [len(chunk["text"].split()) + 2 for chunk in chunks],
    ),
}


@pytest.fixture(scope="module")
def folder_for(encoder, translator, tmp_path_factory):
    @cache
    def folder(task):
        own = tmp_path_factory.mktemp(task) / "model"
        if task in ("translation", "summarization"):
            shutil.copytree(translator("t5"), own)
            update_json(own / "config.json", {"task_specific_params": T5_TASKS})
        elif task == "fill_mask":
            shutil.copytree(encoder("bert", "masked"), own)
            update_json(own / "tokenizer_config.json", {"mask_token": "[UNK]"})
        elif task == "embedding":
            saved(own, encoder("bert", "embedding"))
        elif task == "generation":
            return causal(encoder, "gpt2")
        else:
            head = {"ner": "token", "redaction": "token", "question_answering": "span"}.get(task, "sequence")
            return encoder("bert", head, labels={"zero_shot": NLI, "rerank": ["relevance"]}.get(task))
        return own

    return folder


def has_object(task):
    return HAS_OLD_PIPELINES or task not in ("translation", "summarization", "question_answering")


def users_object(task, folder):
    case = CASES[task]
    if case.task:
        return pipeline(case.task, folder, **case.settings) if has_object(task) else folder
    return (SentenceTransformer if task == "embedding" else CrossEncoder)(str(folder), device="cpu")


def from_object(task, folder):
    """The user's UDF. What the object holds is not passed again."""
    case = CASES[task]
    return case.factory(users_object(task, folder), **(case.arguments if task == "chunk" else {}))


def from_object_or_folder(task, folder):
    return from_object(task, folder) if has_object(task) else CASES[task].factory(folder, **CASES[task].arguments)


def log_pipeline(users, name, settings=None):
    """MLflow's own code for the flavor. A pipeline's settings go into it as `model_config`."""
    signature = mlflow.models.infer_signature("a", "b")
    return mlflow.transformers.log_model(
        users, name, model_config=settings, signature=signature, pip_requirements=["torch"]
    ).model_uri


def by_hub_name(task, folder, request):
    with mock_hub.serving(folder, request.getfixturevalue("monkeypatch")):
        return CASES[task].factory(f"org/{task}", **CASES[task].arguments)


def by_folder(task, folder, request):
    return CASES[task].factory(folder, **CASES[task].arguments)


def by_object(task, folder, request):
    return from_object(task, folder)


def by_pipeline_udf(task, folder, request):
    return pipeline_udf(CASES[task].task, users_object(task, folder))


def by_model_and_tokenizer(task, folder, request):
    """Taken out of the pipeline where there is one, which may have changed them."""
    case, users = CASES[task], users_object(task, folder)
    if isinstance(users, transformers.Pipeline):
        return case.factory(users.model, tokenizer=users.tokenizer, **case.arguments)
    network = getattr(transformers, case.auto_class).from_pretrained(folder)
    return case.factory(network, tokenizer=transformers.AutoTokenizer.from_pretrained(folder), **case.arguments)


def by_mlflow_flavor(task, folder, request):
    request.getfixturevalue("store")
    case, users = CASES[task], users_object(task, folder)
    if task == "embedding":
        return case.factory(mlflow.sentence_transformers.log_model(users, task, pip_requirements=["torch"]).model_uri)
    if task == "rerank":
        users = pipeline("text-classification", folder)
    return case.factory(log_pipeline(users, task, case.settings), **(case.arguments if task == "chunk" else {}))


def by_logged_model(task, folder, request):
    request.getfixturevalue("store")
    return CASES[task].factory(log_model(from_object_or_folder(task, folder), f"our-{task}").model_uri)


def by_saved_stage(task, folder, request):
    request.getfixturevalue("spark")
    path = str(request.getfixturevalue("tmp_path") / "stage")
    InferenceTransformer(from_object_or_folder(task, folder)).save(path)
    return InferenceTransformer.load(path).udf


def exists(way, task):
    if way is by_pipeline_udf:
        return has_object(task) and task not in ("embedding", "rerank", "chunk", "redaction")
    return has_object(task) or way not in (by_object, by_mlflow_flavor)


WAYS = [
    *(by_hub_name, by_folder, by_object, by_pipeline_udf),
    *(by_model_and_tokenizer, by_mlflow_flavor, by_logged_model, by_saved_stage),
]


@pytest.mark.parametrize(("way", "task"), [(way, task) for way in WAYS for task in CASES if exists(way, task)])
def test_the_udf_answers_as_the_users_own_pipeline(way, task, folder_for, request):
    case, folder = CASES[task], folder_for(task)
    expected = case.oracle(users_object(task, folder))
    assert any(expected)
    assert list(map(case.view, results(way(task, folder, request), *case.columns))) == rounded(expected)


def test_the_tiny_t5_depends_on_its_prefix(folder_for):
    """Or the cases above would pass without one."""
    prefixes = ["", *(settings["prefix"] for settings in T5_TASKS.values())]
    folder = folder_for("translation")
    outputs = {tuple(generate(folder, [prefix + text for text in TEXTS], num_beams=2)) for prefix in prefixes}
    assert len(outputs) == len(prefixes)


ENGLISH, FRENCH = ["Databricks is based in San Francisco."], ["Databricks est basé à San Francisco."]


def test_the_real_t5_translates_into_french_from_a_folder_that_lost_its_prefix(hub, tmp_path):
    for file in hub(T5).iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "config.json").unlink()
    config = transformers.AutoConfig.from_pretrained(hub(T5))
    del config.task_specific_params["translation_en_to_fr"]["prefix"]
    config.save_pretrained(tmp_path)
    assert results(translation_udf(tmp_path, "en", "fr", backend="transformers"), ENGLISH) == FRENCH


if HAS_OLD_PIPELINES:

    def test_a_real_t5_pipeline_gives_its_french_directly_and_from_the_registry(hub, store):
        users = pipeline("translation_en_to_fr", hub(T5))
        assert [users(ENGLISH[0])[0]["translation_text"]] == FRENCH
        udf = translation_udf(users)
        log_model(udf, "ours", registered_model_name="french")
        for udf_again in (udf, translation_udf("models:/french/1"), translation_udf(log_pipeline(users, "flavor"))):
            assert results(udf_again, ENGLISH) == FRENCH
        assert results(translation_udf(users, target_lang="de"), ["The house is old."]) == ["Das Haus ist alt."]

    def test_a_real_t5_summarizer_gives_its_summary(hub):
        users, text = pipeline("summarization", hub(T5)), " ".join(SENTENCES[:6])
        assert results(summarization_udf(users), [text]) == [users(text)[0]["summary_text"]]
