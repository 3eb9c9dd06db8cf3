"""Times us through Spark local[2], warm, in turns with the peers."""

from contextlib import ExitStack
from statistics import median

from benchmarks import peers
from benchmarks.cases import CASES
from benchmarks.recipes import SCHEMAS
from benchmarks.timing import report, seconds
from benchmarks.workload import ROWS, for_round, frame_of, halves, job, thinned

_WITH_WRAPPERS = (
    "sst2",
    "reviews",
    "mixed",
    "ner",
    "embedding",
    "zero_shot",
    "question_answering",
    "rerank",
)
"""The cases in which the pipeline is also timed behind Spark's and MLflow's wrappers."""


def measure(spark, name, data, folder, rounds):
    """The rows a second of each rival."""
    with ExitStack() as servers:
        return _in_turns(spark, name, data, folder, rounds, servers)


def _in_turns(spark, name, data, folder, rounds, servers):
    case, (tuning, rows), (count, slow_count) = CASES[name], halves(name, data), ROWS[name]
    udf = case.udf()
    quick = {label: case.udf(**options) for label, options in _variants(case).items()}
    quick |= peers.expert_udfs(name, tuning[: count // (3 if SCHEMAS[case.factory] == "string" else 8)], servers)
    sample = max(slow_count // 6, *peers.BATCH_SIZES.get(name, [16]))
    slow = peers.recipe_udfs(spark, name, tuning[:sample], folder, name in _WITH_WRAPPERS) if case.has_peers else {}
    for group, size in ((quick, count // 2), (slow, 4)):
        for peer in group.values():
            job(peer, frame_of(spark, tuning[:size], case.columns))
    rates = {}
    for turn in range(rounds):
        chosen = for_round(rows, turn, count)
        for group, size in ((quick, count), (slow, slow_count)):
            frame = frame_of(spark, thinned(chosen, size), case.columns) if group else None
            for label, peer in group.items():
                rates.setdefault(label, []).append(size / seconds(job, peer, frame))
    rates = {label: median(values) for label, values in rates.items()}
    report(f"{name}: {case.model}, on {udf.model_info['backend']}", rates)
    return rates


def _variants(case):
    """The options of each of our own UDFs that is timed."""
    if case.shape and case.factory == "classification_udf":  # With random weights, every label is a close call.
        return {"sparkinfer": {}, "general path": {"backend": "transformers"}}
    if case.shape:  # CTranslate2's own converter needs the real tokenizer.
        return {"sparkinfer": {}, "CTranslate2": {"backend": "ctranslate2"}}
    return {"sparkinfer": {}, "fast": {"precision": "fast"}}
