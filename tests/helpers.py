"""Running a task without Spark, and asking transformers the same question."""

import numpy as np
import torch
import transformers

from sparkinfer.backends.base import Placement
from sparkinfer.runner import loaded
from sparkinfer.runner.job import plan
from sparkinfer.runner.runner import Runner

T5 = "google-t5/t5-small"
NER = "dslim/bert-base-NER"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def runner(task, model, options=None, *, on=None, gpu=None, **arguments):
    """`on` is the backend that must have been chosen."""
    job = plan(task, model, options or {}, **arguments)
    assert on in (None, job.backend)
    return Runner(job, Placement(gpu))


def run(task, model, *columns, options=None, **arguments):
    return runner(task, model, options, **arguments).run(*columns).to_pylist()


def unload_all():
    loaded.overflows.clear()
    while loaded._loaded:
        loaded._loaded.popitem()[1].close()


def pipeline(task, model, **keywords):
    return transformers.pipeline(task, model=str(model), device="cpu", **keywords)


def spans(entities):
    return [(e.get("entity_group") or e["entity"], e["start"], e["end"]) for e in entities]


def assert_same_labels(ours, theirs, tolerance=1e-4):
    assert [row["label"] for row in ours] == [row["label"] for row in theirs]
    np.testing.assert_allclose([r["score"] for r in ours], [r["score"] for r in theirs], atol=tolerance, rtol=0)


def assert_same_entities(ours, theirs, tolerance=1e-4):
    assert [spans(row) for row in ours] == [spans(row) for row in theirs]
    ours, theirs = ([entity["score"] for row in rows for entity in row] for rows in (ours, theirs))
    assert ours
    np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0)


@torch.inference_mode()
def generate(model, texts, source=None, **settings):
    """`generate` on each text alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, **({"src_lang": source} if source else {}))
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(model)
    settings = {k: tokenizer.convert_tokens_to_ids(v) if k.endswith("_id") else v for k, v in settings.items()}
    outputs = [network.generate(torch.tensor([tokenizer(text).input_ids]), **settings)[0] for text in texts]
    # A made-up M2M100 tokenizer does not count its language codes as special.
    codes = set(getattr(tokenizer, "lang_token_to_id", {}).values())
    return tokenizer.batch_decode(
        [[i for i in ids.tolist() if i not in codes] for ids in outputs], skip_special_tokens=True
    )


def collected(frame):
    """The first column, as plain dicts and lists."""
    return [next(iter(row.asDict(recursive=True).values())) for row in frame.collect()]
