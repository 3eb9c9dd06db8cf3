"""`benchmarks/gpu.py` is run only now and then, on a borrowed GPU, so it is kept working here: tiny, and untimed."""

import os
import sys
from unittest import mock

import pytest
import transformers

from benchmarks import gpu, shapes
from tests import simulated_cuda, tiny
from tests.tensorrt import double


def bert_base(folder):
    return tiny.encoder(folder, "bert", "sequence", num_hidden_layers=1, max_position_embeddings=512)


def t5_base(folder):
    config = transformers.AutoConfig.from_pretrained(tiny.translator(folder, "t5"))
    config.task_specific_params = {"translation_en_to_fr": {"prefix": "translate English to French: "}}
    config.save_pretrained(folder)
    return folder


def texts(kind, count, seed):
    return [f"{seed} {i} {tiny.SENTENCES[i % 5]}" for i in range(count if count <= 20 else 4)]


@pytest.mark.parametrize(
    ("part", "backend", "reports"),
    [("encoder", "packed", 4), ("latency", "packed", 1), ("tensorrt", "tensorrt", 5), ("translation", "", 2)],
)
def test_each_part_runs_to_its_reports(monkeypatch, capsys, part, backend, reports):
    for function in (bert_base, t5_base, texts):
        monkeypatch.setattr(shapes, function.__name__, function)
    monkeypatch.setattr(gpu, "OUTPUT_TOKENS", 2)
    monkeypatch.setattr(gpu, "ROWS", {"sentences": 20, "reviews": 20})
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    monkeypatch.setattr(sys, "argv", ["gpu.py", part])
    for setter in ("set_verbosity_error", "disable_progress_bar"):  # They would outlast the test.
        monkeypatch.setattr(transformers.logging, setter, lambda: None)
    with mock.patch.dict(os.environ), double.installed(), simulated_cuda.installed():
        gpu.main()
    assert capsys.readouterr().out.count(f"  sparkinfer, {backend}") == reports
