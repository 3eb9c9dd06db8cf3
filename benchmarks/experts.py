"""The experts: hand-tuned UDFs with sorted batches, on ONNX Runtime or CTranslate2, or on OpenVINO."""

import json
import sys
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.cases import CASES, TRANSLATE

FOLDER = Path("build/experts").absolute()
_NETWORKS = {
    "classification_udf": "AutoModelForSequenceClassification",
    "ner_udf": "AutoModelForTokenClassification",
    "embedding_udf": "AutoModel",
}
CASE_NAMES = ("sst2", "reviews", "mixed", "ner", "embedding", "translation", "t5_base")
SIZES = (256, 512, 1024, 2048)
"""The tokens in a batch to choose among."""


def convert(name):
    """On the driver, once."""
    import torch
    import transformers

    case = CASES[name]
    folder = FOLDER / case.model.replace("/", "--")
    if (folder / "tokenizer.json").exists():
        return
    if case.factory == "translation_udf":
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(case.model).convert(str(folder), force=True)
    else:
        from onnxruntime.transformers.optimizer import optimize_model

        folder.mkdir(parents=True, exist_ok=True)
        network = getattr(transformers, _NETWORKS[case.factory]).from_pretrained(
            case.model, attn_implementation="eager"
        )
        example = torch.tensor([[1, 1, 1, 0]] * 2)
        names = ["input_ids", "attention_mask"]
        axes = {name: {0: "batch", 1: "length"} for name in names}
        file = str(folder / "plain.onnx")
        torch.onnx.export(
            network,
            (example, example.clone()),
            file,
            input_names=names,
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
        config = network.config
        # Fuses attention, GELU and the layer norms.
        fused = optimize_model(file, "bert", config.num_attention_heads, config.hidden_size)
        fused.save_model_to_file(str(folder / "fused.onnx"))
        config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(case.model).save_pretrained(folder)


@cache
def expert(name, openvino=False, compute_type="float32"):
    """A function from the tokens in a batch and a list of texts to results."""
    import tokenizers

    case = CASES[name]
    folder = FOLDER / case.model.replace("/", "--")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256 if case.factory == "embedding_udf" else 512)
    if case.factory == "translation_udf":
        return _translator(folder, tokenizer, compute_type)
    return _encoder((_openvino if openvino else _onnx_runtime)(folder), folder, tokenizer, case.factory)


def _translator(folder, tokenizer, compute_type):
    import ctranslate2

    translator = ctranslate2.Translator(str(folder), compute_type=compute_type, intra_threads=1)

    def run(budget, texts):
        sources = [e.tokens for e in tokenizer.encode_batch([TRANSLATE + text for text in texts])]
        results = translator.translate_batch(
            sources, beam_size=4, max_batch_size=budget, batch_type="tokens", max_decoding_length=299
        )
        return tokenizer.decode_batch([[tokenizer.token_to_id(t) or 0 for t in r.hypotheses[0]] for r in results])

    return run


def _onnx_runtime(folder):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(folder / "fused.onnx", options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def _openvino(folder):
    """It fuses the graph itself."""
    sys.modules["openvino_telemetry"] = None  # OpenVINO then takes its own silent stand-in.
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "bf16", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(folder / "plain.onnx", "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True)[0]


def _encoder(network, folder, tokenizer, factory):
    labels = list(json.loads((folder / "config.json").read_text()).get("id2label", {}).values())
    finish = {"classification_udf": _label, "ner_udf": _entities, "embedding_udf": _vector}[factory]

    def run(budget, texts):
        encodings = tokenizer.encode_batch(texts)
        order = sorted(range(len(texts)), key=lambda i: -len(encodings[i]))
        results = [None] * len(texts)
        while order:
            width = len(encodings[order[0]])
            batch, order = order[: budget // width or 1], order[budget // width or 1 :]
            ids = np.array([encodings[i].ids + [0] * (width - len(encodings[i])) for i in batch])
            outputs = network({"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)})
            for i, output in zip(batch, outputs, strict=True):
                results[i] = finish(output, encodings[i], texts[i], labels)
        return results

    return run


def _softmax(logits):
    scores = np.exp(logits - logits.max(-1, keepdims=True))
    return scores / scores.sum(-1, keepdims=True)


def _label(logits, encoding, text, labels):
    return {"label": labels[logits.argmax()], "score": float(_softmax(logits).max())}


def _vector(hidden, encoding, text, labels):
    mean = hidden[: len(encoding)].mean(0)
    return mean / np.linalg.norm(mean)


def _entities(logits, encoding, text, labels):
    scores, entities, current, previous = _softmax(logits), [], None, None
    for word, (start, end), best, score in zip(
        encoding.word_ids, encoding.offsets, scores.argmax(1), scores.max(1), strict=False
    ):
        if word is not None and word != previous:
            label = labels[best]
            if label == "O":
                current = None
            elif not current or label[0] == "B" or current["entity_group"] != label[2:]:
                entities.append(current := {"entity_group": label[2:], "score": float(score), "start": start})
        if word is not None and current:
            current.update(end=end, word=text[current["start"] : end])
        previous = word
    return entities
