"""Compares our results, through Spark, with the references', and scores both on the public labels.

python -m benchmarks.agreement DATA [CASE ...] [--option backend=onnx] [--fast]
"""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks import scores
from benchmarks.cases import CASES, read
from benchmarks.recipes import recipe
from benchmarks.workload import session

# Every nth row, where the reference is slow.
STEPS = {
    "reviews": 10,
    "mixed": 5,
    "ner_multi": 5,
    "translation": 5,
    "translation_late_stop": 10,
    "rerank": 3,
    "zero_shot": 10,
    "mpnet": 5,
    "modernbert": 5,
    "deberta": 30,
    "bart_mnli": 50,
    "summarization": 4,
    "generation": 20,
    "t5_base": 50,
    "bart_cnn": 8,
    "flan": 15,
    "chat": 15,
}
COUNTS = {"translation": 1020, "t5_base": 20, "bart_cnn": 8} | dict.fromkeys(
    ("summarization", "generation", "flan", "chat"), 200
)
"""For these, the rows after every nth follow, up to this count."""
JOINED = "ner_joined"
SAVED = Path("build/references")


def reference(name, rows):
    """Slow, and so kept between runs. Sorted rows pad less, and give the same answers."""
    file = SAVED / f"{name}.json"
    known = json.loads(file.read_text()) if file.exists() else {}
    keys = [json.dumps([row[column] for column in CASES[name].columns]) for row in rows]
    if new := sorted(set(keys) - known.keys(), key=len):
        results = recipe(name, dtype="float32")(8, *map(list, zip(*map(json.loads, new), strict=True)))
        SAVED.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(known | dict(zip(new, results, strict=True)), default=lambda x: x.tolist()))
        known = json.loads(file.read_text())
    return [known[key] for key in keys]


def sample(name, data):
    rows, step = CASES[name].rows(data), STEPS.get(name, 1)
    if name not in COUNTS:
        return rows[::step]
    chosen = [row for first in range(step) for row in rows[first::step]]
    if name == "summarization":  # There are too few articles.
        chosen += read(data, "reviews")
    return chosen[: COUNTS[name]]


def through_spark(spark, name, rows, options):
    case = CASES[name]
    udf = case.udf(**options)
    frame = spark.createDataFrame([[row[c] for c in case.columns] for row in rows], list(case.columns))
    results = frame.select(udf(*case.columns).alias("result")).collect()
    return udf.model_info["backend"], [row.asDict(recursive=True)["result"] for row in results]


def compare(name, rows, ours, theirs):
    if CASES[name].factory == "translation_udf":
        from sparkinfer.tasks.sentences import split_sentences

        # Where the model wrote its unknown token we write U+FFFD, and the reference nothing.
        ours, theirs = ([" ".join(text.replace("\ufffd", "").split()) for text in side] for side in (ours, theirs))
        single = [len(split_sentences(row["text"], "en")) == 1 for row in rows]
        ours, theirs = (np.array(side, object)[single].tolist() for side in (ours, theirs))
    if isinstance(ours[0], str):
        return f"same text on {np.mean(np.array(ours) == np.array(theirs)):.2%} of {len(ours)}"
    if name == "rerank":
        return f"scores within {np.abs(np.subtract(ours, theirs)).max():.1e}"
    if CASES[name].factory == "embedding_udf":
        cosines = (np.array(ours) * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
        return f"lowest cosine {cosines.min():.7f}"
    a, b = _scored_items(ours), _scored_items(theirs)
    same = a.keys() & b.keys()
    error = max(abs(a[key] - b[key]) for key in same)
    total = max(len(a), len(b))
    return f"same on {len(same) / total:.2%} of {total} labels or spans, scores within {error:.1e}"


def _scored_items(results):
    return {
        (row, *map(item.get, ("label", "entity_group", "start", "end"))): item["score"]
        for row, result in enumerate(results)
        for item in (result if isinstance(result, list) else [result])
    }


def joined(rows, count, separator):
    """Documents of `count` rows each, with their entities."""
    documents = []
    for first in range(0, len(rows), count):
        text, entities = "", []
        for row in rows[first : first + count]:
            entities += [e | {"start": e["start"] + len(text), "end": e["end"] + len(text)} for e in row["entities"]]
            text += row["text"] + separator
        documents.append({"text": text.removesuffix(separator), "entities": entities})
    return documents


def score_joined(spark, data, options):
    """Entities in long documents, which should be as good as in the rows that they are made of."""
    rows = CASES["ner"].rows(data)
    for name, own, counts in (("news", rows[:600], (12, 60, 400)), ("web", rows[1000:], (60,))):
        ways = {"row by row": own} | {f"{n} joined by {gap!r}": joined(own, n, gap) for n in counts for gap in " \n"}
        for way, documents in ways.items():
            found = through_spark(spark, "ner", documents, options)[1]
            print(f"{JOINED}, {len(own)} {name} rows, {way}: {scores.entity_f1(documents, found)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=[*(name for name in CASES if CASES[name].has_peers), JOINED])
    parser.add_argument("--option", action="append", default=[], help="NAME=VALUE, for our factory")
    parser.add_argument("--fast", action="store_true", help="compare precision='fast' with our default, on all rows")
    parser.add_argument("--every", type=int, help="take every nth row")
    arguments = parser.parse_args()
    options = dict(option.split("=") for option in arguments.option)
    spark = session()
    for name in arguments.cases:
        if name == JOINED:
            score_joined(spark, arguments.data, options | ({"precision": "fast"} if arguments.fast else {}))
            continue
        every = arguments.every or arguments.fast
        rows = CASES[name].rows(arguments.data)[::every] if every else sample(name, arguments.data)
        theirs = through_spark(spark, name, rows, options)[1] if arguments.fast else reference(name, rows)
        backend, ours = through_spark(spark, name, rows, options | ({"precision": "fast"} if arguments.fast else {}))
        print(f"{name}, {len(rows)} rows, {backend}: {compare(name, rows, ours, theirs)}", flush=True)
        if score := scores.BY_CASE.get(name):
            print(f"  ours: {score(rows, ours)}; reference: {score(rows, theirs)}", flush=True)


if __name__ == "__main__":
    main()
