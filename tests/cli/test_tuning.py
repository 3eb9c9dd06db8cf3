import os
import time

from sparkinfer.cli.measurement import watch_gpu
from sparkinfer.cli.tuning import Candidate, Outcome, agrees, best
from tests.tiny import SENTENCES


def test_tune_measures_what_runs_and_says_why_the_rest_cannot(spark, command, marian, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(SENTENCES), encoding="utf-8")
    search = ["--backend=onnx", "--backend=tensorrt", "--precision=float32", "--batch-size=2", "--device=cpu"]
    ran = command("tune", tmp_path / "a.txt", "-m", marian, "--task=translate", "--sample=8", *search)
    assert ran.status == 0, ran.err
    title, _, reference, onnx, tensorrt, capped, *_, flags, keywords = ran.out.splitlines()
    assert "translation of 8 rows on cpu" in title
    for line, batch in ((reference, "auto"), (capped, "2")):
        cells = line.split()
        assert cells[:3] == ["auto", "float32", batch] and cells[-1] == "100.0%"
        assert all(float(cell.replace(",", "")) > 0 for cell in cells[3:7])
    assert "skipped: The onnx backend" in onnx and "not used for text generation" in onnx
    assert "skipped: TensorRT needs a GPU" in tensorrt
    assert "--precision float32" in flags and "precision='float32'" in keywords


def test_a_tasks_flag_needs_its_task(command):
    assert "--task classify" in command("tune", "a.txt", "-m", "b", "--top-k", 2).refusal


def test_speed_never_outweighs_agreement():
    figures = {"float32": (100, 1.0), "fast": (900, 0.98), "float16": (200, 1.0), "bfloat16": (204, 1.0)}
    outcomes = [Outcome(Candidate("auto", name), *pair) for name, pair in figures.items()]
    assert best(outcomes, 0.99).candidate.precision == "float16"


def test_agreement_needs_the_same_labels_and_close_numbers():
    entity = {"entity_group": "PER", "score": 0.9, "start": 0}
    assert agrees([entity], [entity | {"score": 0.905}]) and agrees([0.6, 0.8], [0.601, 0.799])
    for other in ([], None, [entity | {"score": 0.8}], [entity | {"start": 1}]):
        assert not agrees([entity], other)
    assert not agrees([0.006, 0.008], [0.008, 0.006]) and not agrees("a", "b")


def test_gpu_use_is_read_for_the_visible_gpu(tmp_path, monkeypatch):
    fake, asked = tmp_path / "nvidia-smi", tmp_path / "asked"
    fake.write_text(f'#!/bin/sh\nprintf "0\\n80\\n90\\n"\necho "$@" > {asked}.new\nmv {asked}.new {asked}\n')
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    with watch_gpu(1) as readings:
        while not asked.exists():
            time.sleep(0.01)
    assert readings == [80, 90] and "--id=6" in asked.read_text()
