"""Times the image tasks through Spark local[2], in turns with the pipeline at its best batch size.

The pictures are distinct 640x480 JPEGs, cut from the two photographs that scikit-learn ships.
"""

import argparse
import io
import os
import random
import sys
from functools import cache, partial

import numpy as np
import pandas as pd
from PIL import Image
from pyspark.sql import functions

from benchmarks.timing import fastest, in_turns, report
from benchmarks.workload import job, session
from sparkinfer import classification_udf

MODELS = {"vit": ("google/vit-base-patch16-224", 96), "resnet": ("microsoft/resnet-50", 320)}
"""With the rows of one job."""
BATCH_SIZES = (1, 4, 16)


def photographs(count, seed=0):
    from sklearn.datasets import load_sample_images

    originals, draw, files = list(map(Image.fromarray, load_sample_images().images)), random.Random(seed), []
    for _ in range(count):
        original = draw.choice(originals)
        height = draw.uniform(0.5, 1) * original.height
        width = height * 4 / 3
        left, top = draw.uniform(0, original.width - width), draw.uniform(0, original.height - height)
        original.resize((640, 480), box=(left, top, left + width, top + height)).save(
            file := io.BytesIO(), "JPEG", quality=90
        )
        files.append(file.getvalue())
    return files


@cache
def _pipeline(model):
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers.pipeline("image-classification", model, device="cpu")


def pipeline_labels(model, batch_size, files):
    images = [Image.open(io.BytesIO(file)) for file in files]
    return [row[0] for row in _pipeline(model)(images, batch_size=batch_size, top_k=1)]


def pipeline_udf(model):
    size = fastest({size: partial(pipeline_labels, model, size) for size in BATCH_SIZES}, photographs(16, seed=-1))
    _pipeline.cache_clear()
    udf = functions.pandas_udf(
        lambda files: pd.DataFrame(pipeline_labels(model, size, files)), "label string, score float"
    )
    return f"pipeline, {size} at a time", udf


def frame_of(spark, files):
    frame = spark.createDataFrame(spark.sparkContext.parallelize([(file,) for file in files], 2), "content binary")
    frame.cache().count()
    return frame


def measure(spark, model, rows, rounds):
    label, peer = pipeline_udf(model)
    udfs = {"sparkinfer": classification_udf(model), "fast": classification_udf(model, precision="fast"), label: peer}
    sample = frame_of(spark, photographs(rows // 3, seed=-2))
    *ours, theirs = ([row[0] for row in sample.select(udf("content")).collect()] for udf in udfs.values())
    frames = [frame_of(spark, photographs(rows, seed=turn + 3)) for turn in range(rounds)]
    turns = [range(turn * rows, (turn + 1) * rows) for turn in range(rounds)]
    rivals = {name: (lambda turn, udf=udf: job(udf, frames[turn.start // rows]), turns) for name, udf in udfs.items()}
    rates = in_turns(rivals, rounds)
    report(model, rates, "images/s")
    print(f"  fast is {rates['fast'] / rates[label]:.2f}x the pipeline")
    for name, results in zip(udfs, ours, strict=False):
        same = np.mean([a.label == b.label for a, b in zip(results, theirs, strict=True)])
        apart = max(abs(a.score - b.score) for a, b in zip(results, theirs, strict=True))
        print(f"  {name}: {same:.1%} of {len(theirs)} labels are the pipeline's, with scores within {apart:.1e}")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.images", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(MODELS))
    parser.add_argument("--rows", type=int, help="of one job")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", PYSPARK_PYTHON=sys.executable)
    spark = session()
    for name in arguments.cases:
        spark.sparkContext.environment["WORKERS"] = name  # New ones, which hold no other model.
        model, rows = MODELS[name]
        measure(spark, model, arguments.rows or rows, arguments.rounds)


if __name__ == "__main__":
    from benchmarks import images  # So that workers import these functions, and keep their pipeline.

    images.main()
