"""Our share of the machine's matrix rate: the operations that a job needs, over those that its time would allow."""

import timeit
from statistics import median

from benchmarks.cases import CASES
from benchmarks.timing import seconds
from benchmarks.workload import ROWS, for_round, frame_of, halves, job, thinned
from sparkinfer.models.outputs import Output
from sparkinfer.runner.runner import Placement, Runner


def measure(spark, name, data, folder, rounds):
    case, (tuning, rows), count = CASES[name], halves(name, data), ROWS[name][0]
    udf, shares = case.udf(), []
    if (
        udf.job.task().spec.config["model_type"] not in ("bert", "distilbert", "roberta", "mpnet")
        and name != "translation"
    ):
        return None
    job(udf, frame_of(spark, tuning[: count // 4], case.columns))
    for turn in range(rounds):
        chosen = for_round(rows, turn, count)
        # Counting a translation's work means running it.
        work = count * operations(udf.job, thinned(chosen, 24) if name == "translation" else chosen)
        rate = matrix_rate(spark)
        shares.append(work / seconds(job, udf, frame_of(spark, chosen, case.columns)) / rate)
    print(f"\n{name}: {median(shares):.0%} of {rate / 1e9:.0f} GFLOP/s", flush=True)
    return median(shares)


def matrix_rate(spark):
    """The best float32 operations a second, on both cores at once, in the quickest product that torch has."""

    def rate(_):
        import torch

        from sparkinfer.backends.packed.layers.linear import fastest_linear

        x = torch.ones(512, 768)
        linear = fastest_linear(x.device, x.dtype)(torch.ones(768, 768), x[0])
        return 20 * 2 * 512 * 768**2 / min(timeit.repeat(lambda: linear(x), number=20, repeat=15))

    return spark.sparkContext.parallelize(range(2), 2).map(rate).sum()


def operations(model_job, rows):
    """A row's mean, in the products that we run: work that we skip is not counted."""
    task, columns = model_job.task(), list(map(list, zip(*rows, strict=True)))
    lengths, config = task.encode(columns).sequences.lengths, task.spec.config
    if task.output is not Output.GENERATED_TOKENS:
        keys = (
            ("dim", "hidden_dim", "n_layers")
            if "dim" in config
            else ("hidden_size", "intermediate_size", "num_hidden_layers")
        )
        width, inner, layers = map(config.get, keys)
        layer = lengths * (4 * width**2 + 2 * width * inner + 2 * width * lengths)
        last = layer / lengths + (lengths - 1) * 2 * width**2 if task.output is Output.SEQUENCE_LOGITS else layer
        return 2 * float(((layers - 1) * layer + last).sum()) / len(rows)
    width, inner, layers = config["d_model"], config["d_ff"], config["num_layers"]
    written = task.model.tokenizer.encode(Runner(model_job, Placement()).run(*columns).to_pylist()).lengths + 1
    source = layers * (6 * width**2 + 2 * width * inner)  # With the keys and values that the decoder reads.
    step = source + width * config["vocab_size"]
    return 2 * float(lengths.sum() * source + written.sum() * task.settings["num_beams"] * step) / len(rows)
