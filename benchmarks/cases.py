"""What is measured: for each task a model, rows of public data, and the reference library's call.

The data folder holds JSON Lines files, described in docs/performance.md.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

TOPICS = ["politics", "sport", "business"]
INSTRUCTION = (
    "You work at the news desk of a regional paper, and you help the editors to sort the wire reports that arrive each "
    "morning. Read the report below with care. Then say in one short sentence what it is about, who is involved, and "
    "which section of the paper should carry it: politics, business, sport, culture or local news. Do not add facts "
    "that the report lacks, and do not give your own opinion of it.\n\nReport: "
)
"""About 100 tokens."""
TRANSLATE = "translate English to French: "


@dataclass(frozen=True)
class Case:
    factory: str
    model: str
    rows: Callable
    """From the data folder to dicts. The UDF reads `columns` of them."""
    columns: tuple = ("text",)
    keywords: dict = field(default_factory=dict)
    has_peers: bool = True
    shape: str | None = None
    """The function of `shapes` that makes the model, for one that is timed with random weights."""

    def udf(self, **options):
        import sparkinfer

        if self.shape and not Path(self.model).exists():
            from benchmarks import shapes

            getattr(shapes, self.shape)(self.model)
        return getattr(sparkinfer, self.factory)(self.model, **self.keywords, **options)


@cache
def read(data, name):
    with Path(data, f"{name}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def _stsb(data):
    return [{"text": row[side], "score": row["score"]} for row in read(data, "stsb") for side in "ab"]


def _mixed(data):
    """Ten sentences to a review."""
    return [*read(data, "wmt_en_fr"), *read(data, "reviews")[:300]]


def _prompts(data):
    return [{"text": " ".join(row["text"].split()[:12])} for row in read(data, "wmt_en_fr")]


def _behind(prefix):
    return lambda data: [{"text": prefix + row["text"]} for row in read(data, "wmt_en_fr")]


SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SHAPES = Path("build/shapes").absolute()
FIXED_LENGTH = {"num_beams": 4, "early_stopping": True, "max_new_tokens": 32}
PAIR = ("question", "context")
CASES = {
    "sst2": Case("classification_udf", SST2, lambda data: read(data, "sst2")),
    "reviews": Case("classification_udf", SST2, lambda data: read(data, "reviews"), keywords={"long_text": "truncate"}),
    "mixed": Case("classification_udf", SST2, _mixed, keywords={"long_text": "truncate"}),
    "ner": Case("ner_udf", "dslim/bert-base-NER", lambda data: read(data, "ner")),
    "ner_multi": Case("ner_udf", "dslim/bert-base-NER", lambda data: read(data, "ner_multi")),
    "redaction": Case("redaction_udf", "dslim/bert-base-NER", lambda data: read(data, "ner"), has_peers=False),
    "embedding": Case("embedding_udf", "sentence-transformers/all-MiniLM-L6-v2", _stsb),
    "mpnet": Case("embedding_udf", "sentence-transformers/all-mpnet-base-v2", _stsb),
    "modernbert": Case("embedding_udf", "answerdotai/ModernBERT-base", _stsb),
    "deberta": Case(
        "classification_udf", str(SHAPES / "deberta"), lambda data: read(data, "wmt_en_fr"), shape="deberta_v3_base"
    ),
    "translation": Case(
        "translation_udf",
        "google-t5/t5-small",
        lambda data: read(data, "wmt_en_fr"),
        keywords={"source_lang": "en", "target_lang": "fr"},
    ),
    "translation_late_stop": Case(
        "translation_udf",
        "google-t5/t5-small",
        lambda data: read(data, "wmt_en_fr")[1:],
        keywords={"source_lang": "en", "target_lang": "fr", "early_stopping": False},
    ),
    "question_answering": Case(
        "question_answering_udf",
        "distilbert/distilbert-base-cased-distilled-squad",
        lambda data: read(data, "squad"),
        PAIR,
    ),
    "rerank": Case("rerank_udf", "cross-encoder/ms-marco-MiniLM-L6-v2", lambda data: read(data, "squad"), PAIR),
    "zero_shot": Case(
        "zero_shot_udf",
        "cross-encoder/nli-MiniLM2-L6-H768",
        lambda data: read(data, "wmt_en_fr"),
        keywords={"labels": TOPICS},
    ),
    "bart_mnli": Case(
        "zero_shot_udf", "facebook/bart-large-mnli", lambda data: read(data, "wmt_en_fr"), keywords={"labels": TOPICS}
    ),
    "summarization": Case(
        "summarization_udf",
        "google-t5/t5-small",
        lambda data: read(data, "summaries"),
        keywords={"long_text": "truncate"},
    ),
    "generation": Case("generation_udf", "distilbert/distilgpt2", _prompts, keywords={"max_new_tokens": 24}),
    "t5_base": Case(
        "translation_udf",
        "google-t5/t5-base",
        lambda data: read(data, "wmt_en_fr"),
        keywords={"source_lang": "en", "target_lang": "fr"},
    ),
    **{
        shape: Case(
            "generation_udf", str(SHAPES / shape), _behind(""), keywords=FIXED_LENGTH, shape=shape, has_peers=False
        )
        for shape in ("marian", "nllb_600m")
    },
    "bart_cnn": Case(
        "summarization_udf",
        "facebook/bart-large-cnn",
        lambda data: read(data, "summaries"),
        keywords={"long_text": "truncate"},
    ),
    "flan": Case(
        "generation_udf", "google/flan-t5-small", _behind("Translate to German: "), keywords={"max_new_tokens": 64}
    ),
    "chat": Case(
        "generation_udf", "HuggingFaceTB/SmolLM2-135M-Instruct", _behind(INSTRUCTION), keywords={"max_new_tokens": 24}
    ),
}
