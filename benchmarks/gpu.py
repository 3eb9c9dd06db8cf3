"""Times the GPU paths beside transformers. Needs no Spark, Java or download.

python benchmarks/gpu.py [encoder] [latency] [tensorrt] [translation]
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch
import transformers

from benchmarks import shapes
from benchmarks.timing import fastest, in_turns, report, seconds
from sparkinfer import SparkInferError
from sparkinfer.backends.base import Placement
from sparkinfer.runner.job import plan
from sparkinfer.runner.runner import Runner
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.translation import Translation

ROWS = {"sentences": 20000, "reviews": 3000}
OUTPUT_TOKENS = 32  # Random weights never end a sentence, so every rival writes this many.


def ours(task, model, options, **arguments):
    return Runner(plan(task, model, options, **arguments), Placement(0, os.cpu_count()))


def load(model, auto=transformers.AutoModelForSequenceClassification):
    return transformers.AutoTokenizer.from_pretrained(model), auto.from_pretrained(model).cuda()


@torch.inference_mode()
def sorted_batches(tokenizer, network, budget, texts):
    """The expert's loop: one call to tokenize, batches by tokens, and no wait until the end."""
    backend = tokenizer.backend_tokenizer
    backend.enable_truncation(512)
    rows = sorted((e.ids for e in backend.encode_batch_fast(texts)), key=len, reverse=True)
    outputs, start = [], 0
    while start < len(rows):
        batch = rows[start : start + budget // len(rows[start])]
        ids = np.zeros((len(batch), len(batch[0])), np.int64)
        for i, row in enumerate(batch):
            ids[i, : len(row)] = row
        ids = torch.from_numpy(ids).pin_memory().cuda(non_blocking=True)
        outputs.append(network(ids, attention_mask=ids != 0).logits)
        start += len(batch)
    return torch.cat(outputs).float().softmax(-1).cpu()


def encoder(model, backend="auto"):
    runner = ours(Classification, model, {"long_text": "truncate", "backend": backend})
    pipeline = transformers.pipeline("text-classification", str(model), device=0, batch_size=32, truncation=True)
    tokenizer, network = load(model)
    experts = {n: partial(sorted_batches, tokenizer, network.half(), n) for n in (8192, 16384, 32768, 65536)}
    for kind, count in ROWS.items():
        warm, *inputs = (shapes.texts(kind, count, seed) for seed in range(1, 5))
        scores = runner.run(warm).field("score").to_numpy()[:256]
        error = np.abs(scores - [row["score"] for row in pipeline(warm[:256])]).max()
        tokens = np.mean([len(ids) for ids in tokenizer(warm[:2000], truncation=True).input_ids])
        for threads in (os.cpu_count(), 1):
            os.environ["TOKENIZERS_PARALLELISM"] = str(threads > 1).lower()
            budget = fastest(experts, warm[: count // 2])
            rivals = {
                f"sparkinfer, {runner.job.backend}": (runner.run, inputs),
                f"sorted float16 model, {budget} tokens a batch": (experts[budget], inputs),
                "pipeline, batch size 32": (pipeline, [rows[: count // 20] for rows in inputs]),
            }
            title = f"BERT-base, {kind} of {tokens:.0f} tokens, tokenizing on {threads} cores"
            report(f"{title} (scores within {error:.0e} of float32)", in_turns(rivals))
        os.environ["TOKENIZERS_PARALLELISM"] = "true"


def latency(model, backend="auto"):
    runner = ours(Classification, model, {"backend": backend})

    @torch.inference_mode()
    def eager(tokenizer, network, texts):
        for text in texts:
            network(**tokenizer(text, return_tensors="pt").to("cuda")).logits.softmax(-1).cpu()

    tokenizer, half = load(model)
    rivals = {
        f"sparkinfer, {runner.job.backend}": lambda texts: [runner.run([text]) for text in texts],
        "eager, float16": partial(eager, tokenizer, half.half()),
        "eager, float32": partial(eager, *load(model)),
    }
    warm, *inputs = (shapes.texts("sentences", 200, seed) for seed in range(1, 5))
    for function in rivals.values():
        function(warm)
    report("BERT-base, one sentence a call, text to label", in_turns({n: (f, inputs) for n, f in rivals.items()}))


def tensorrt(model):
    try:
        runner = ours(Classification, model, {"backend": "tensorrt"})
        print(f"\nBuilt, checked and loaded the engine in {seconds(runner.run, ['a']):.0f} s")
    except SparkInferError as error:
        print(f"\nTensorRT did not run: {error}")
        return
    encoder(model, "tensorrt")
    latency(model, "tensorrt")


def translation(model):
    tokenizer, network = load(model, transformers.AutoModelForSeq2SeqLM)

    @torch.inference_mode()
    def pipeline(size, texts):
        """What the translation pipeline of transformers 4 does. Version 5 has none."""
        for start in range(0, len(texts), size):
            prompts = [f"translate English to French: {text}" for text in texts[start : start + size]]
            inputs = tokenizer(prompts, padding=True, return_tensors="pt").to("cuda")
            outputs = network.generate(**inputs, num_beams=4, early_stopping=True, max_new_tokens=OUTPUT_TOKENS)
            tokenizer.batch_decode(outputs, skip_special_tokens=True)

    warm, *inputs = (shapes.texts("sentences", 1024, seed) for seed in range(1, 5))
    size = fastest({n: partial(pipeline, n) for n in (128, 256, 512)}, warm[:512])
    for precision in ("auto", "fast"):
        options = {"max_new_tokens": OUTPUT_TOKENS, "precision": precision}
        runner = ours(Translation, model, options, source_lang="en", target_lang="fr")
        runner.run(warm)
        rivals = {
            f"sparkinfer, {', '.join(runner.counters.backends)}": (runner.run, inputs),
            f"pipeline, batch size {size}": (partial(pipeline, size), [rows[:512] for rows in inputs]),
        }
        report(f"t5-base, 4 beams, precision={precision}", in_turns(rivals, rounds=2))


def main():
    parts = {part.__name__: part for part in (encoder, latency, tensorrt, translation)}
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and a CUDA build of torch.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRANSFORMERS_CACHE"] = os.environ["SPARKINFER_LOCAL_DIR"] = folder
        for name in sys.argv[1:] or parts:
            make = shapes.t5_base if name == "translation" else shapes.bert_base
            model = Path(folder, make.__name__)
            parts[name](model if model.exists() else make(model))


if __name__ == "__main__":
    main()
