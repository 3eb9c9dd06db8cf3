"""Times us through Spark local[2], warm, in turns with the peers."""

from statistics import median

from benchmarks import peers
from benchmarks.cases import CASES
from benchmarks.timing import report, seconds
from benchmarks.workload import ROWS, for_round, frame_of, halves, job, thinned


def measure(spark, name, data, folder, rounds):
    """The rows a second of each rival."""
    case, (tuning, rows), (count, slow_count) = CASES[name], halves(name, data), ROWS[name]
    udf = case.udf()
    quick = {"sparkinfer": udf}
    if case.shape:  # Random weights make every label a close call, so "fast" would tell nothing.
        quick["general path"] = case.udf(backend="transformers")
    else:
        quick["fast"] = case.udf(precision="fast")
    quick |= peers.expert_udfs(name, tuning[: count // (3 if case.factory == "translation_udf" else 8)])
    if case.factory == "translation_udf":
        quick["CTranslate2 at int8"] = case.udf(backend="ctranslate2", precision="fast")
    sample = max(slow_count // 6, *peers.BATCH_SIZES.get(name, [16]))
    slow = peers.recipe_udfs(spark, name, tuning[:sample], folder)
    for group, size in ((quick, count // 2), (slow, 4)):
        warm = frame_of(spark, tuning[:size], case.columns)
        for peer in group.values():
            job(peer, warm)
    rates = {}
    for turn in range(rounds):
        chosen = for_round(rows, turn, count)
        for group, size in ((quick, count), (slow, slow_count)):
            frame = frame_of(spark, thinned(chosen, size), case.columns)
            for label, peer in group.items():
                rates.setdefault(label, []).append(size / seconds(job, peer, frame))
    rates = {label: median(values) for label, values in rates.items()}
    report(f"{name}: {case.model}, on {udf.model_info['backend']}", rates)
    return rates
