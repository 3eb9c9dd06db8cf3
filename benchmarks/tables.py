"""A language model over a table: its speed beside the pipeline, and how right its typed answers are.

python -m benchmarks.tables DATA [--part choices|schema|constraint|types|teacher|accuracy|retry] [--scale 0.1]

Everything runs through Spark local[2]. It exits with 1 if a target is missed.
"""

import argparse
import json
import os
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import torch
from pyspark import TaskContext
from pyspark.sql import functions as F

from benchmarks.cases import read
from benchmarks.timing import fastest, report, seconds
from benchmarks.workload import frame_of, job, session
from sparkinfer import generation_udf, metrics
from sparkinfer.spark.session import get_session

SMOL, FLAN = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-base"
MOODS = ["positive", "negative"]
SORTING = (
    "You sort sentences from film reviews for a newspaper's archive. Decide whether the writer liked the film. "
    "A sentence is positive if it praises the film, its actors, its story or its look, or if it urges people to see "
    "it. It is negative if it finds the film dull, clumsy, false or too long, or if it warns people away. Where a "
    "sentence has both praise and blame, go by its last clause. Read irony as the writer meant it, and do not judge "
    "the film's subject, only what is said of the film. Answer with one word, positive or negative, and nothing else."
)
EXTRACTING = (
    "You fill in a card for each sentence of a newspaper's archive. Answer with one JSON object and nothing else. "
    "Its field topic is one of politics, business, science, sport, culture and other. Its field place is the town or "
    "country that the sentence is about, or null if it names none. Its field year is the year that it names, or null. "
    "Its field quotes is true if it quotes what someone said, and otherwise false. Take each value from the sentence "
    "itself, keep names as they are spelled there, and never guess at what the sentence does not say."
)
CARD = {
    "properties": {
        "topic": {"enum": ["politics", "business", "science", "sport", "culture", "other"]},
        "place": {"type": ["string", "null"], "maxLength": 40},
        "year": {"type": ["integer", "null"], "minimum": 0, "maximum": 2100},
        "quotes": {"type": "boolean"},
    },
    "required": ["topic", "place", "year", "quotes"],
}
SCHEMAS = {
    "enum and nullable fields": {"system": EXTRACTING, "schema": CARD},
    "an array": {"template": "List the facts in: {text}", "schema": "city string, nights int, extras array<string>"},
    "nested, with a number": {
        "template": "Say who is named, and where, as JSON: {text}",
        "schema": "people array<string>, place struct<name: string, abroad: boolean>, importance double",
    },
}
QUESTION = "Review: {text}\nIs this review positive or negative?"


class Bench:
    def __init__(self, spark, data, scale, rounds):
        self.spark, self._data, self._scale, self.rounds = spark, data, scale, rounds

    def rows(self, name, count, turn=0):
        """Distinct ones, and others in each turn."""
        texts, count = list(dict.fromkeys(row["text"] for row in read(self._data, name))), self.scaled(count)
        return [(text,) for text in (texts * 2)[turn * count % len(texts) :][:count]]

    def frame(self, name, count, turn=0):
        return frame_of(self.spark, self.rows(name, count, turn), ["text"])

    def scaled(self, count):
        return max(int(count * self._scale), 4)

    def results(self, udf, name, count):
        return dict(self.frame(name, count).select("text", udf("text")).collect())

    def labels(self, name):
        return {row["text"]: row["label"].lower() for row in read(self._data, name) if row.get("split", "dev") == "dev"}

    def ratio(self, title, name, ours, count, peer, peer_count):
        """`peer` takes a batch size and texts. It runs in a pandas UDF, at its best size, on rows sorted by length."""
        sample = [text for (text,) in self.rows(name, 16, turn=40)]
        size = fastest({size: partial(peer, size) for size in (4, 16)}, sorted(sample, key=len))
        rivals = {"sparkinfer": (ours, count), "transformers pipeline": (_sorted_udf(peer, size), peer_count)}
        rates = {label: [] for label in rivals}
        for udf, _ in rivals.values():
            job(udf, self.frame(name, 4))
        for turn in range(self.rounds):
            for label, (udf, rows) in rivals.items():
                rates[label].append(self.scaled(rows) / seconds(job, udf, self.frame(name, rows, turn)))
        ours_rate, peer_rate = map(median, rates.values())
        report(title, dict(zip(rivals, (ours_rate, peer_rate), strict=True)))
        return ours_rate / peer_rate


def _sorted_udf(peer, size):
    def run(texts):
        ordered = texts.iloc[texts.str.len().argsort()]
        return pd.Series(peer(size, ordered.tolist()), ordered.index).sort_index()

    return F.pandas_udf(run, "string")


@cache
def pipeline(model):
    import transformers

    task = "text2text-generation" if model == FLAN else "text-generation"
    pipe = transformers.pipeline(task, model, device="cpu", model_kwargs={"torch_dtype": torch.float32})
    pipe.tokenizer.padding_side = "right" if model == FLAN else "left"
    return pipe


def _answers(system, size, texts, **keywords):
    chats = [[{"role": "system", "content": system}, {"role": "user", "content": text}] for text in texts]
    rows = pipeline(SMOL)(chats, batch_size=size, do_sample=False, return_full_text=False, **keywords)
    return [row[0]["generated_text"] for row in rows]


def generated_labels(size, texts):
    """It is given no more tokens than a label and the end token take."""
    return _answers(SORTING, size, texts, max_new_tokens=2)


def flan_labels(size, texts):
    prompts = [QUESTION.format(text=text) for text in texts]
    return [row["generated_text"] for row in pipeline(FLAN)(prompts, batch_size=size, num_beams=1, max_new_tokens=2)]


@cache
def _byte_tokenizer():
    from llguidance import LLTokenizer, hf

    return hf.from_tokenizer(pipeline(SMOL).tokenizer, slices=LLTokenizer.json_slices())


def constrained_cards(size, texts):
    """llguidance as a logits processor, with our layout of the JSON, so that both write the same tokens."""
    from llguidance import LLMatcher

    layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    schema = CARD | {"type": "object", "additionalProperties": False}
    start = LLMatcher(_byte_tokenizer(), LLMatcher.grammar_from_json_schema(schema, overrides=layout))
    cards = []
    for first in range(0, len(texts), size):
        mask = partial(_mask, start, [])
        cards += _answers(EXTRACTING, size, texts[first : first + size], max_new_tokens=256, logits_processor=[mask])
    return cards


def _mask(start, matchers, ids, scores):
    for matcher, token in zip(matchers, ids[:, -1].tolist(), strict=False):
        if not matcher.is_stopped():
            matcher.consume_token(token)
    matchers += [start.deep_copy() for _ in range(len(ids) - len(matchers))]
    allowed = np.stack([np.frombuffer(matcher.compute_logit_bias(), np.uint8) for matcher in matchers])
    return scores.masked_fill(torch.from_numpy(allowed[:, : scores.shape[1]] == 0), -torch.inf)


def choices(bench):
    """An encoder reads the instruction anew with each text, so flan-t5 has no prefix to save, and no target."""
    flan = generation_udf(FLAN, template=QUESTION, choices=MOODS)
    bench.ratio(f"choices: {FLAN}", "sst2", flan, 160, flan_labels, 96)
    ours = generation_udf(SMOL, system=SORTING, choices=MOODS)
    return bench.ratio(f"choices: {SMOL}", "sst2", ours, 256, generated_labels, 48) >= 6


def schema(bench):
    ours = generation_udf(SMOL, system=EXTRACTING, schema=CARD)
    return bench.ratio(f"schema: {SMOL}", "ner", ours, 160, constrained_cards, 32) >= 4


def constraint(bench):
    """The time of each token written, in a free string, where the mask is dearest and nothing is forced.

    Each UDF runs with two limits, so that the prompt's cost falls out of the difference.
    """
    endless = {"properties": {"story": {"type": "string", "minLength": 4000}}, "required": ["story"]}
    frame, short, long = bench.frame("sst2", 128), 8, 40
    udfs = {
        (kind, limit): generation_udf(SMOL, max_new_tokens=limit, on_error="null", **arguments)
        for limit in (short, long)
        for kind, arguments in {"schema": {"schema": endless}, "free": {"min_new_tokens": limit}}.items()
    }
    job(udfs["schema", short], frame)
    times = [{key: seconds(job, udf, frame) for key, udf in udfs.items()} for _ in range(bench.rounds)]
    tokens = bench.scaled(128) * (long - short)
    rates = {kind: tokens / median(t[kind, long] - t[kind, short] for t in times) for kind in ("schema", "free")}
    report("a constraint's cost", rates, "tokens/s")
    return rates["free"] / rates["schema"] <= 1.15


def types(bench):
    """Spark itself refuses a value of another type than the column's, so what is left to check is the errors."""
    shares = []
    for name, arguments in SCHEMAS.items():
        udf = generation_udf(SMOL, on_error="report", **arguments)
        rows = list(bench.results(udf, "ner", 1000).values())
        errors, cut = (sum(bool(row[field]) for row in rows) for field in ("error", "truncated"))
        assert errors == metrics(udf).failures
        print(f"{name}: {errors} errors and {cut} loops closed in {len(rows)} rows", flush=True)
        print("   ", udf.returnType["result"].dataType.simpleString(), json.dumps(rows[0].result.asDict(True)))
        shares.append(errors / len(rows))
    return max(shares) < 0.01


@torch.inference_mode()
def _teacher_forced(model, text, answers):
    tokenizer, network = pipeline(model).tokenizer, pipeline(model).model
    if model == FLAN:
        prompt = tokenizer(QUESTION.format(text=text), return_tensors="pt").input_ids
        labels = [tokenizer(answer, return_tensors="pt").input_ids for answer in answers]
        return torch.stack([-network(prompt, labels=ids).loss * ids.shape[1] for ids in labels]).softmax(0)
    chat = [{"role": "user", "content": QUESTION.format(text=text)}]
    prompt, scores = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False), []
    for answer in answers:
        ids = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
        logits = network(torch.tensor([prompt + ids]), logits_to_keep=len(ids) + 1).logits[0, :-1]
        scores.append(logits.log_softmax(1)[range(len(ids)), ids].sum())
    return torch.stack(scores).softmax(0)


def teacher(bench):
    answers, gaps = ["positive", "negative", "positive and negative", "Positive."], []
    for model in (SMOL, FLAN):
        rows = bench.results(generation_udf(model, template=QUESTION, choices=answers), "sst2", 32)
        expected = {text: _teacher_forced(model, text, answers) for text in rows}
        same = sum(row.label == answers[expected[text].argmax()] for text, row in rows.items())
        gaps.append(max(abs(row.score - float(expected[text][answers.index(row.label)])) for text, row in rows.items()))
        print(f"{model}: {same} of {len(rows)} labels as by teacher forcing, and scores within {gaps[-1]:.1e}")
    return max(gaps) <= 1e-4


def accuracy(bench):
    labels = bench.labels("sst2")
    rows = bench.results(generation_udf(FLAN, template=QUESTION, choices=MOODS), "sst2", len(labels))
    right = [row.label == labels[text] for text, row in rows.items() if text in labels]
    print(f"SST-2 with {FLAN}: {sum(right)} of {len(right)}, or {np.mean(right):.1%}")
    return True


def retry(bench):
    """Each task fails once, after it has drawn all its rows."""
    bench.spark.stop()
    bench.spark = get_session("local[2,2]", **{"spark.ui.showConsoleProgress": "false"})
    udf = generation_udf(SMOL, do_sample=True, seed=1, max_new_tokens=12)
    drawn = bench.spark.range(0, bench.scaled(32), 1, 2).select(udf(F.lit("Name a colour, and a thing that has it.")))
    with tempfile.TemporaryDirectory() as folder:

        def fail_once(rows):
            texts, context = [text for (text,) in rows], TaskContext.get()
            if not context.attemptNumber():
                Path(folder, str(context.partitionId())).write_text(json.dumps(texts))
                raise RuntimeError("This attempt is meant to fail.")
            return texts

        second = drawn.rdd.mapPartitions(fail_once).collect()
        first = [text for partition in "01" for text in json.loads(Path(folder, partition).read_text())]
    same = sum(a == b for a, b in zip(first, second, strict=True))
    print(f"retried tasks: {same} of {len(first)} rows the same, of which {len(set(second))} are distinct")
    return first == second


PARTS = {part.__name__: part for part in (choices, schema, constraint, types, teacher, accuracy, retry)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="of each part's rows")
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", PYSPARK_PYTHON=sys.executable)
    torch.set_num_threads(1)
    bench = Bench(session(), arguments.data, arguments.scale, arguments.rounds)
    if missed := [name for name in arguments.part or PARTS if not PARTS[name](bench)]:
        sys.exit(f"Missed: {', '.join(missed)}")


if __name__ == "__main__":
    from benchmarks import tables  # Workers find a peer's cached pipeline only by its module's name.

    tables.main()
