"""The usual score of each data set, from its rows and a system's results."""

import re
import string
from collections import Counter

import numpy as np


def accuracy(rows, results):
    return f"accuracy {np.mean([row['label'] == r['label'] for row, r in zip(rows, results, strict=True)]):.2%}"


def _f1(gold, found):
    return 2 * (gold & found).total() / max(gold.total() + found.total(), 1)


def entity_f1(rows, results):
    gold = Counter((i, e["start"], e["end"], e["label"]) for i, row in enumerate(rows) for e in row["entities"])
    # The data has no MISC.
    found = Counter(
        (i, e["start"], e["end"], e["entity_group"])
        for i, row in enumerate(results)
        for e in row
        if e["entity_group"] != "MISC"
    )
    return f"F1 {100 * _f1(gold, found):.2f}"


def spearman(rows, vectors):
    from scipy.stats import spearmanr

    similarities = (np.array(vectors[::2]) * vectors[1::2]).sum(axis=1)
    return f"Spearman {100 * spearmanr(similarities, [row['score'] for row in rows[::2]])[0]:.2f}"


def bleu(rows, texts):
    import sacrebleu

    return f"BLEU {sacrebleu.corpus_bleu(texts, [[row['reference'] for row in rows]]).score:.2f}"


def squad(rows, results):
    def words(text):
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return re.sub(r"\b(a|an|the)\b", " ", bare).split()

    pairs = [([words(a) for a in row["answers"]], words(r["answer"])) for row, r in zip(rows, results, strict=True)]
    f1 = np.mean([max(_f1(Counter(answer), Counter(found)) for answer in gold) for gold, found in pairs])
    return f"exact match {100 * np.mean([found in gold for gold, found in pairs]):.1f}, F1 {100 * f1:.2f}"


def rouge(rows, texts):
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    pairs = [(row["references"], text) for row, text in zip(rows, texts, strict=True) if "references" in row]
    scored = [scorer.score_multi(*pair) for pair in pairs]
    return ", ".join(f"{kind} {100 * np.mean([s[kind].fmeasure for s in scored]):.1f}" for kind in scored[0])


BY_CASE = {
    "sst2": accuracy,
    "reviews": accuracy,
    "ner": entity_f1,
    "ner_multi": entity_f1,
    "embedding": spearman,
    "translation": bleu,
    "question_answering": squad,
    "summarization": rouge,
}
