"""Translation of real text, with t5-small from English to French. docs/translation.md has the figures.

python -m benchmarks.translation messy DATA [--step 5]     what survives, and BLEU, for each form of dressing
python -m benchmarks.translation plain DATA [--step 1]     BLEU on the plain rows
python -m benchmarks.translation hostile                   how the time grows with a text that repeats one thing
python -m benchmarks.translation speed DATA --against DIR  plain rows a second, here and in another checkout, in turns
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.cases import CASES
from benchmarks.scores import bleu

CASE = CASES["translation"]
HOSTILE = [
    *"<@1`*_[{\\&#%~|>-/.:$ \t\nA",
    *("<a ", "<b>", "</b>", "<b>a", "<!--", "<script>", '<a b="', "[a](", "![", "[a]: b\n", "`a", "*a ", "**a*", "{{"),
    *("a@", "a.", "a/", "a_", "C:\\", "http://", "&amp;", "&#", "a\n", "> ", "- ", "a|b\n-|-\n", "```\n", "a(", "A "),
    *("\u0301", "👍", "🇫", "\u200d", "ř", "µ ", "{a} b ", "a < "),
    *("\\n", "a\\nb ", "\\'", "C:\\a ", "=", "1s ", "at a.b(", "Error\n", "A Inc.\n", "Thanks,\n", "北。"),
]


def translator(**keywords):
    """The runner of one Spark task, on one core."""
    from sparkinfer.backends.base import Placement
    from sparkinfer.runner.job import plan
    from sparkinfer.runner.runner import Runner
    from sparkinfer.tasks.translation import Translation

    return Runner(plan(Translation, CASE.model, {}, **CASE.keywords, **keywords), Placement())


def plain(rows, runner):
    texts = runner.run([row["text"] for row in rows]).to_pylist()
    marked = sum("\ufffd" in text for text in texts)
    print(f"plain, {len(rows)} texts: {bleu(rows, texts)}, U+FFFD in {marked}", flush=True)


def messy(rows):
    from benchmarks.dressing import KEEP, SCORED, UNSCORED
    from sparkinfer.tasks.sentences import split_sentences

    runner = translator(keep=KEEP)
    plain(rows, runner)
    for turn, (form, dress) in enumerate((SCORED | UNSCORED).items()):
        chosen = rows if form in SCORED else rows[turn % 10 :: 10]
        dressed = [dress(row["text"], random.Random(f"{form} {row['text']}")) for row in chosen]
        before = runner.counters.fallback_sentences
        pairs = list(zip(dressed, runner.run([item.text for item in dressed]).to_pylist(), strict=True))
        fallbacks = runner.counters.fallback_sentences - before
        sentences = sum(len(split_sentences(row["text"], "en")) for row in chosen)
        report = f"{form}, {len(pairs)} texts: {sum(item.is_intact(out) for item, out in pairs)} intact"
        report += f", another way for {fallbacks} of {sentences} sentences ({fallbacks / sentences:.1%})"
        if form in SCORED:
            report += f", {bleu(chosen, [' '.join(item.undress(out).split()) for item, out in pairs])}"
        print(report, flush=True)


def hostile(size):
    """The time outside the model, which translates each distinct sentence once."""
    runner = translator()
    runner.run(["Warm up on <b>example.com</b>."])
    for unit in HOSTILE:
        seconds = []
        for length in (size // 4, size):
            began = time.process_time()
            runner.task.encode([[f"See {unit * (length // len(unit))} now."]])
            seconds.append(time.process_time() - began)
        print(f"{unit!r:16}{seconds[1]:6.2f} s, {seconds[1] / seconds[0]:4.1f} times a quarter's", flush=True)


def serve(rows):
    """Times the rows once for each line that it reads."""
    runner, texts = translator(), [row["text"] for row in rows]
    runner.run(texts[:8])
    print("ready", flush=True)
    for _ in sys.stdin:
        began = time.perf_counter()
        runner.run(texts)
        print(len(texts) / (time.perf_counter() - began), flush=True)


def speed(data, step, other, rounds):
    here = Path(__file__).parent.parent
    # The other checkout gives the library, and this one the benchmark.
    script = f"import sparkinfer, sys; sys.path[0] = {str(here)!r}; from benchmarks.translation import main; main()"
    command = [sys.executable, "-B", "-c", script, "serve", data.resolve(), f"--step={step}"]
    with tempfile.TemporaryDirectory() as caches:
        servers, rates = {}, {here: [], other: []}
        for number, folder in enumerate(rates):
            environment = os.environ | {"TRANSFORMERS_CACHE": f"{caches}/{number}", "OMP_NUM_THREADS": "1"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            servers[folder] = subprocess.Popen(command, cwd=folder, env=environment, **pipes)
            servers[folder].stdout.readline()
        for turn in range(rounds):
            for folder in list(servers)[:: -1 if turn % 2 else 1]:
                print(file=servers[folder].stdin, flush=True)
                rates[folder].append(float(servers[folder].stdout.readline()))
        for folder, server in servers.items():
            server.communicate()
            print(f"{folder}: {median(rates[folder]):.2f} rows/s, of", *(f"{rate:.2f}" for rate in rates[folder]))
    print(f"here against there: {median(a / b for a, b in zip(*rates.values(), strict=True)):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["messy", "plain", "hostile", "speed", "serve"])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--step", type=int, help="take every nth row")
    parser.add_argument("--against", type=Path, help="another checkout")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", type=int, default=1_000_000, help="of a hostile text, in characters")
    arguments = parser.parse_args()
    if arguments.part == "hostile":
        return hostile(arguments.size)
    if arguments.data is None or (arguments.part == "speed" and arguments.against is None):
        parser.error("name the data folder, and for speed the other checkout")
    step = arguments.step or {"messy": 5, "plain": 1}.get(arguments.part, 20)
    if arguments.part == "speed":
        return speed(arguments.data, step, arguments.against.resolve(), arguments.rounds)
    rows = CASE.rows(arguments.data)[::step]
    if arguments.part == "plain":
        return plain(rows, translator())
    return messy(rows) if arguments.part == "messy" else serve(rows)


if __name__ == "__main__":
    main()
