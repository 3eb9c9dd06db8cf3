"""What `redaction_udf` finds, what it masks wrongly, and how its time grows on hostile text.

python -m benchmarks.redaction DATA [--part recall|wrong|time|names]

It exits with 1 if a target is missed.
"""

import argparse
import re
import sys
import time
from pathlib import Path
from random import Random

from benchmarks.cases import CASES, read
from benchmarks.personal_data import LOOKALIKES, SURROUNDINGS, VALUES, alone, beside_another, digits
from sparkinfer import redaction_udf
from sparkinfer.runner.runner import Placement, Runner

COUNT = 2000
LEAST_RECALL = 0.99
MOST_WRONG = 0.001
MOST_GROWTH = 6
"""For four times the text. Quadratic time would give 16."""
HOSTILE = [
    "<",
    "@",
    "1",
    "`",
    "1 ",
    "12 ",
    "012 ",
    "a.",
    "a@",
    "a@a.",
    "1.",
    "1-",
    ":",
    "a:",
    "+1 ",
    "(",
    "0\n",
    "DE12 ",
    "A-",
    "\\",
    "\\n",
    "%20",
    "&a",
    "a=1+",
    "1+",
    "1-\n",
    "<b>2125550123",
    "\u0301",
]


def masker(model=None, labels=None):
    runner = Runner(redaction_udf(model, labels, on_error="raise").job, Placement())
    return lambda texts: runner.run(texts).to_pylist()


def share_right(cases):
    texts, expected = zip(*cases, strict=True)
    return sum(a == b for a, b in zip(masker()(texts), expected, strict=True)) / len(texts)


def recall(data):
    """A value counts only if all of it is masked, under its own label, and nothing around it is."""
    random, shares = Random(0), []
    for name, kind in VALUES.items():
        shares += [share_right(place(random, *kind) for _ in range(COUNT)) for place in (alone, beside_another)]
        print(f"{name}: {shares[-2]:.2%} alone, {shares[-1]:.2%} beside another value")
    for name, make in LOOKALIKES.items():
        shares.append(share_right([random.choice(SURROUNDINGS).format(make(random))] * 2 for _ in range(COUNT)))
        print(f"{name}: {shares[-1]:.2%} stay")
    return min(shares) >= LEAST_RECALL


def wrong(data):
    """Every row that changes counts as wrong, though a few hold real addresses and numbers."""
    changed = total = 0
    for name in ("wmt_en_fr", "summaries", "reviews", "sst2"):
        texts = [row["text"] for row in read(data, name)]
        masked = [after for before, after in zip(texts, masker()(texts), strict=True) if before != after]
        print(f"{name}: {len(masked)} of {len(texts)} rows changed")
        for text in masked:
            print("   ", *re.findall(r".{,40}\[(?:EMAIL|PHONE|CARD|IBAN|IP|SSN)\].{,20}", text))
        changed, total = changed + len(masked), total + len(texts)
    return changed / total <= MOST_WRONG


def hostile_time(data):
    random, mask, growths = Random(0), masker(), []
    texts = {repr(unit): unit * (1_000_000 // len(unit)) for unit in HOSTILE}
    texts["random groups of digits"] = " ".join(digits(random, random.randint(2, 4)) for _ in range(250_000))
    for name, text in texts.items():
        seconds = []
        for part in (text[-len(text) // 4 :], text):
            began = time.process_time()
            mask([part])
            seconds.append(time.process_time() - began)
        growths.append(seconds[1] / max(seconds[0], 0.02))
        print(f"a megabyte of {name}: {seconds[1]:.2f} s, {growths[-1]:.1f} times a quarter's", flush=True)
    return max(growths) <= MOST_GROWTH


def names(data):
    """A name counts as masked if none of its words is left."""
    mask = masker(CASES["ner"].model)
    rows = [row for row in read(data, "ner")[:400] if any(e["label"] == "PER" for e in row["entities"])]
    for spelling, change in {"as written": str, "in lower case": str.lower, "in capitals": str.upper}.items():
        masked = mask([change(row["text"]) for row in rows])
        hidden = [
            set(re.findall(r"\w\w+", change(row["text"][e["start"] : e["end"]]))).isdisjoint(re.findall(r"\w+", text))
            for row, text in zip(rows, masked, strict=True)
            for e in row["entities"]
            if e["label"] == "PER"
        ]
        print(f"names {spelling}: {sum(hidden)} of {len(hidden)} masked")
    return True


PARTS = {"recall": recall, "wrong": wrong, "time": hostile_time, "names": names}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    arguments = parser.parse_args()
    if missed := [name for name in arguments.part or PARTS if not PARTS[name](arguments.data)]:
        sys.exit(f"Missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
