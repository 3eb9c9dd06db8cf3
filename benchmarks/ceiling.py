"""How many operations a row needs, and how many the machine can do."""

import time

from sparkinfer.backends.packed.families import FAMILIES
from sparkinfer.runner.runner import Placement, Runner

SAMPLE = {"translation": 24}
"""The rows to count on, where counting means running the model."""


def matrix_rate(spark):
    """Float32 operations a second, on both cores at once, in the quickest kind of product that torch has."""

    def rate(_):
        import torch

        from sparkinfer.backends.packed.linear import fastest_linear

        x = torch.ones(512, 768)
        linear = fastest_linear(x.device, x.dtype)(torch.ones(768, 768), x[0])
        linear(x)
        began = time.perf_counter()
        for _ in range(200):
            linear(x)
        return 200 * 2 * 512 * 768**2 / (time.perf_counter() - began)

    return spark.sparkContext.parallelize(range(2), 2).map(rate).sum()


def operations(job, rows):
    """A row's mean, in the products that we run: work that we skip is not counted. None for other models."""
    task, columns = job.task(), list(map(list, zip(*rows, strict=True)))
    lengths, config = task.encode(columns).sequences.lengths, task.card.config
    if job.backend == "packed":
        family = FAMILIES[config["model_type"]]
        width, inner, layers = (config[key] for key in (family.width, family.inner_width, family.layers))
        layer = lengths * (4 * width**2 + 2 * width * inner + 2 * width * lengths)
        last = layer / lengths + (lengths - 1) * 2 * width**2 if task.head == "sequence" else layer
        return 2 * float(((layers - 1) * layer + last).sum()) / len(rows)
    if task.name == "translation":
        width, inner, layers = config["d_model"], config["d_ff"], config["num_layers"]
        written = task.model.tokenizer.encode(Runner(job, Placement()).run(*columns).to_pylist()).lengths + 1
        source = layers * (6 * width**2 + 2 * width * inner)  # With the keys and values that the decoder reads.
        step = source + width * config["vocab_size"]
        return 2 * float(lengths.sum() * source + written.sum() * task.settings["num_beams"] * step) / len(rows)
    return None
