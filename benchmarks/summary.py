"""The figures as Markdown tables, and as a chart."""

TITLES = {
    "sst2": "classification, sentences",
    "reviews": "classification, reviews",
    "mixed": "classification, mixed",
    "ner": "entities",
    "redaction": "redaction",
    "embedding": "embeddings",
    "mpnet": "embeddings, all-mpnet-base-v2",
    "modernbert": "embeddings, ModernBERT-base",
    "deberta": "classification, a DeBERTa-v3-base shape",
    "translation": "translation",
    "zero_shot": "zero-shot",
    "bart_mnli": "zero-shot, bart-large-mnli",
    "question_answering": "question answering",
    "rerank": "reranking",
    "generation": "generation",
    "summarization": "summarization",
    "t5_base": "translation, t5-base",
    "marian": "translation, a Marian shape",
    "nllb_600m": "translation, an NLLB-600M shape",
    "bart_cnn": "summarization, bart-large-cnn",
    "flan": "generation, flan-t5-small",
    "chat": "chat, SmolLM2-135M-Instruct",
}
_PEERS = {
    "recipe": "pipeline",
    **{name: name for name in ("predict_batch_udf", "spark_udf")},
    "expert": "tuned ONNX Runtime or CTranslate2",
    **{
        name: name
        for name in ("OpenVINO", "CTranslate2", "CTranslate2 at int8", "llama.cpp", "llama.cpp at int8", "general path")
    },
}
_INTERFACES = ("with_inference", "SQL", "Connect", "streaming", "MLflow", "command")


def write(figures, chart):
    if peers := figures.get("peers"):
        shares, starts = figures.get("ceiling", {}), figures.get("start", {})
        header = ["Rows/s", *_PEERS.values(), "Of peak FLOP/s", "First 10 rows"]
        _table(header, {name: _against_peers(peers[name], shares.get(name), starts.get(name)) for name in peers})
        _draw(peers, chart)
    if interfaces := figures.get("interfaces"):
        _table(["UDF, seconds", *_INTERFACES], {name: _against_udf(times) for name, times in interfaces.items()})


def _table(header, rows):
    print(f"\n| Task | {' | '.join(header)} |\n{'|---' * (len(header) + 1)}|")
    for name, title in TITLES.items():
        if name in rows:
            print(f"| {title} | {' | '.join(rows[name])} |")


def _against_peers(rates, share, start):
    ours = [rates[name] for name in ("sparkinfer", "fast") if name in rates]
    return [
        " / ".join(f"{rate:.1f}" if rate < 100 else f"{rate:,.0f}" for rate in ours),
        *(" / ".join(f"{rate / rates[peer]:.2f}" for rate in ours) if peer in rates else "" for peer in _PEERS),
        f"{share:.0%}" if share else "",
        f"{start['sparkinfer']:.1f} s, {start['recipe'] / start['sparkinfer']:.1f}" if start else "",
    ]


def _against_udf(times):
    sizes = list(times.values())
    ratios = (" / ".join(f"{s['UDF'] / s[way]:.2f}" for s in sizes if way in s) for way in _INTERFACES)
    return [" / ".join(f"{size['UDF']:.1f}" for size in sizes), *ratios]


def _draw(peers, file):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    bars = {
        "expert": ("tuned job, float32", "#b8b8b8"),
        "OpenVINO": ("tuned OpenVINO, bfloat16", "#6e6e6e"),
        "sparkinfer": ("sparkinfer", "#56b4e9"),
        "fast": ('sparkinfer, precision="fast"', "#0060a8"),
    }
    names = [name for name in TITLES if "recipe" in peers.get(name, ())]
    figure = Figure((8, 1 + 0.62 * len(names)), layout="constrained")
    axes = figure.subplots()
    for place, (key, (label, colour)) in enumerate(bars.items()):
        found = {i: peers[name][key] / peers[name]["recipe"] for i, name in enumerate(names) if key in peers[name]}
        drawn = axes.barh([i + (place - 1.5) * 0.21 for i in found], found.values(), 0.2, label=label, color=colour)
        axes.bar_label(drawn, fmt="%.1f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), [TITLES[name] for name in names])
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel="Rows a second, as a multiple of a pipeline in a pandas UDF")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
