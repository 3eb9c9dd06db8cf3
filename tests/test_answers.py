"""Choices, schemas, stop strings and seeds, on our decoder and on the general path."""

import json
from datetime import date
from enum import Enum

import numpy as np
import pyarrow as pa
import pydantic
import pytest
import torch
import transformers
from llguidance import LLMatcher

from sparkinfer import ModelError, OptionError
from sparkinfer.backends.base import Placement
from sparkinfer.backends.key_value_budget import KeyValueBudget
from sparkinfer.backends.packed.decoder import model as packed_model
from sparkinfer.backends.packed.decoder.passes import Passes
from sparkinfer.backends.packed.decoder.scheduler import Budget
from sparkinfer.runner.runner import Runner
from sparkinfer.spark.schemas import as_json_schema
from sparkinfer.tasks.answer_schema import AnswerSchema
from sparkinfer.tasks.generation import Generation
from sparkinfer.tasks.json_loops import ways_out
from tests.helpers import run, runner
from tests.test_generation import TEXTS, causal
from tests.tiny import randomize, roberta_style

pytestmark = pytest.mark.versions

BACKENDS = ["packed", "transformers"]
CHOICES = ["The shop", "The shop opens", "The", "Good", "Go on"]


@pytest.fixture(scope="module")
def llama(encoder):
    return encoder("llama", "causal", bos_token_id=0, eos_token_id=2, max_position_embeddings=256)


@torch.inference_mode()
def teacher_forced(model, prompts, choices):
    """Each choice's probability after each prompt, with its end token, normalised over the choices."""
    tokenizer, config = (
        transformers.AutoTokenizer.from_pretrained(model),
        transformers.AutoConfig.from_pretrained(model),
    )
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    network = kind.from_pretrained(model).float()

    def log_probability(prompt, choice):
        if config.is_encoder_decoder:
            labels = tokenizer(choice).input_ids
            return -network(torch.tensor([prompt]), labels=torch.tensor([labels])).loss * len(labels)
        answer = [*tokenizer.encode(choice, add_special_tokens=False), config.eos_token_id]
        logits = network(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(1)[range(len(answer)), answer].sum()

    return torch.tensor([[log_probability(prompt, choice) for choice in choices] for prompt in prompts]).softmax(1)


def assert_teacher_forced(model, ours, texts, choices):
    expected = teacher_forced(model, ours.task.encode([texts]).sequences.tolist(), choices)
    rows = ours.run(texts).to_pylist()
    assert [row["label"] for row in rows] == [choices[best] for best in expected.argmax(1)]
    np.testing.assert_allclose([row["score"] for row in rows], expected.amax(1), atol=1e-4, rtol=0)
    return expected


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["llama", "gpt2", "flan-t5", "bart"])
def test_every_choices_probability_is_that_of_teacher_forcing(encoder, translator, monkeypatch, family, backend):
    model = causal(encoder, family) if family in ("llama", "gpt2") else translator(family)
    monkeypatch.setattr(packed_model, "_CPU_BEAMS", 4 if family in ("gpt2", "bart") else 30)  # Below one trie, or not.
    ours = runner(Generation, model, {"backend": backend}, template="Who: {text}", choices=CHOICES)
    scores, decode = [], ours.task.decode
    ours.task.decode = lambda encoded, outputs: scores.append(outputs) or decode(encoded, outputs)
    expected = assert_teacher_forced(model, ours, TEXTS, CHOICES)
    np.testing.assert_allclose(torch.tensor(scores[0]).log_softmax(1), expected.log(), atol=1e-3)


def test_a_model_whose_state_cannot_be_continued_scores_choices_too(encoder):
    model = encoder("bloom", "causal", eos_token_id=2), encoder("mamba", "causal", eos_token_id=2, state_size=4)
    for folder in model:
        assert_teacher_forced(folder, runner(Generation, folder, choices=CHOICES[:3]), TEXTS[-2:], CHOICES[:3])


def test_a_real_chat_model_scores_choices_within_the_tolerance(hub):
    model, choices = hub("HuggingFaceTB/SmolLM2-135M-Instruct"), ["Yes", "No", "Yes and no"]
    ours = runner(Generation, model, system="Answer.", template="Is {text} a city?", choices=choices, on="packed")
    assert_teacher_forced(model, ours, ["Paris", "milk"], choices)


def steps_of(monkeypatch):
    """The tokens of each step, from now on."""
    sizes, step = [], Passes.step
    monkeypatch.setattr(Passes, "step", lambda self, ids, *others: sizes.append(len(ids)) or step(self, ids, *others))
    return sizes


def test_a_prompt_and_what_choices_share_are_computed_once(llama, monkeypatch):
    ours = runner(Generation, llama, template="The shop opens:{text}", choices=["xyz", "xyq", "x"], usage=True)
    ours.run(["a"])
    before, sizes = ours.counters.prefix_tokens_saved, steps_of(monkeypatch)
    rows = ours.run(["q", "j", "%"]).to_pylist()
    assert sizes == [3 * len(["", "x", "xy", "xyz", "xyq"])]
    assert ours.counters.prefix_tokens_saved - before == 2 * (rows[0]["input_tokens"] - 2)
    assert [row["output_tokens"] for row in rows] == [len(row["result"]["label"]) + 1 for row in rows]


class Mood(Enum):
    GOOD = "good"
    GOODISH = "good enough"


class Guest(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=4)
    adult: bool


class Stay(pydantic.BaseModel):
    mood: Mood
    nights: int | None = pydantic.Field(ge=0, le=99)
    guests: list[Guest] = pydantic.Field(min_length=1, max_length=2)
    price: float = pydantic.Field(ge=0, le=9, multiple_of=0.01)
    floor: int = pydantic.Field(3, ge=1, le=5)


STAY, LONG_ENOUGH = as_json_schema(Stay), {"max_new_tokens": 200}


@torch.inference_mode()
def masked_greedy(model, task, text):
    """One token at a time, with llguidance's own mask."""
    network, grammar = transformers.AutoModelForCausalLM.from_pretrained(model), task._answers._grammar
    matcher: LLMatcher = grammar.begin()._matcher
    (prompt,), written = task.encode([[text]]).sequences.tolist(), []
    while not matcher.is_stopped():
        logits = network(torch.tensor([prompt + written])).logits[0, -1]
        allowed = torch.tensor(list(matcher.compute_logit_bias())[: len(logits)]) > 0
        written.append(int(logits.masked_fill(~allowed, -torch.inf).argmax()))
        matcher.consume_token(written[-1])
    return json.loads(grammar.text(written))


def test_both_paths_write_the_best_tokens_that_the_schema_allows(llama):
    ours, general = (runner(Generation, llama, LONG_ENOUGH | {"backend": b}, schema=STAY, usage=True) for b in BACKENDS)
    rows = ours.run(TEXTS).to_pylist()
    assert rows == general.run(TEXTS).to_pylist()
    assert ours.counters.output_tokens == sum(row["output_tokens"] for row in rows)
    stays = [Stay(**row["result"]) for row in rows]
    assert len(set(map(repr, stays))) > 2
    assert stays[-1] == Stay(**masked_greedy(llama, ours.task, TEXTS[-1]))


def test_an_encoder_decoder_follows_a_schema_too(translator, tmp_path):
    config = transformers.AutoConfig.from_pretrained(translator("bart"), vocab_size=400)
    randomize(transformers.AutoModelForSeq2SeqLM.from_config(config), 0.3).save_pretrained(tmp_path)
    roberta_style("bytes").save_pretrained(tmp_path)
    schema = {"properties": {"ok": {"type": "boolean"}, "n": {"enum": [1, 22]}}, "required": ["ok", "n"]}
    options = {"max_new_tokens": 30}
    ours, general = (
        run(Generation, tmp_path, TEXTS, options=options | {"backend": b}, schema=schema) for b in BACKENDS
    )
    assert ours == general
    assert all(row["ok"] in (True, False) and row["n"] in (1, 22) for row in ours)


def test_forced_tokens_take_no_step(llama, monkeypatch):
    fields = {"a_long_name": {"type": "boolean"}, "another_long_name": {"type": "boolean"}}
    ours = runner(Generation, llama, schema={"properties": fields, "required": list(fields)}, usage=True)
    ours.run(["a"])
    sizes = steps_of(monkeypatch)
    (row,) = ours.run(["Good."]).to_pylist()
    assert len(sizes) <= 4 and row["output_tokens"] > 30
    fixed = {"properties": {"a": {"const": "b"}}, "required": ["a"]}
    assert run(Generation, llama, ["a"], schema=fixed) == [{"a": "b"}]


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_answer_that_reaches_the_limit_is_an_error_and_never_half_a_value(llama, backend):
    whole = run(Generation, llama, TEXTS, options=LONG_ENOUGH, schema=STAY, usage=True)
    limit = sorted(row["output_tokens"] for row in whole)[2]
    ours = runner(Generation, llama, {"max_new_tokens": limit, "on_error": "report", "backend": backend}, schema=STAY)
    for row, expected in zip(ours.run(TEXTS).to_pylist(), whole, strict=True):
        if expected["output_tokens"] <= limit:
            assert row == {"result": expected["result"], "error": None, "truncated": False}
        else:
            assert f"within max_new_tokens={limit}" in row["error"] and not any(row["result"].values())
    assert 0 < ours.counters.failures < len(TEXTS)


@pytest.mark.parametrize(
    ("start", "loop", "expected"),
    [
        ('{"a": [', '"Harry", ', '{"a": ["Harry"]'),
        ('{"a": ["x, [y", ', '"b", "c", ', '{"a": ["x, [y", "b", "c"]'),
        ('{"a": [{"n": [3], "m": 1}, ', '{"n": [1, 2], "m": 1}, ', '{"a": [{"n": [3], "m": 1}, {"n": [1, 2], "m": 1}]'),
        ('{"a": ["It is. ', "So it is, yes. ", '{"a": ["It is. So it is, yes."'),
        ('{"a": "', "3", '{"a": "3"'),
        ('{"a": 0.', "3", '{"a": 0.33333333333333333,'),
    ],
)
def test_a_loop_is_closed_after_its_first_round(start, loop, expected):
    for end in range(200, 200 + len(loop)):
        assert ways_out((start + loop * 300)[:end])[0] == expected
    assert ways_out(start + loop * 2) == []


def test_a_long_answer_that_does_not_repeat_exactly_is_no_loop():
    assert ways_out(json.dumps({"a": [{"unit": "kg", "count": count} for count in range(99)]})[:-2]) == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_answer_that_loops_up_to_the_limit_is_written_again_and_counts_as_cut(encoder, tmp_path, backend):
    """Whatever this model has read, it likes a comma best, then a 7, and then a closing bracket."""
    model = causal(encoder, "gpt2")
    config = transformers.AutoConfig.from_pretrained(model, n_positions=256)
    network = transformers.AutoModelForCausalLM.from_config(config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network.transformer.ln_f.weight.data.zero_()
    network.transformer.ln_f.bias.data.fill_(1)
    for rank, token in enumerate(["]", "7", ","]):
        network.lm_head.weight.data[tokenizer.convert_tokens_to_ids(token)] = rank + 1
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path)

    def answer(**bounds):
        schema = {"properties": {"a": {"type": "array", "items": {"enum": [7]}, **bounds}}, "required": ["a"]}
        options = {"max_new_tokens": 150, "on_error": "report", "backend": backend}
        return run(Generation, tmp_path, ["a"], options=options, schema=schema)[0]

    assert answer() == {"result": {"a": [7]}, "error": None, "truncated": True}
    assert answer(maxItems=40) == {"result": {"a": [7] * 40}, "error": None, "truncated": False}
    assert "not finished" in answer(minItems=90)["error"]


def test_a_json_schema_becomes_the_types_that_can_hold_it():
    guest = pa.struct([("name", pa.string()), ("adult", pa.bool_())])
    assert AnswerSchema.of(STAY).type.equals(
        pa.struct(
            {
                "mood": pa.string(),
                "nights": pa.int64(),
                "guests": pa.list_(guest),
                "price": pa.float64(),
                "floor": pa.int64(),
            }
        )
    )
    day = AnswerSchema.of({"properties": {"day": {"type": ["string", "null"], "format": "date"}}})
    assert day.convert({"day": "2031-05-03"}) == {"day": date(2031, 5, 3)}
    assert day.convert({}) == {"day": None}


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"type": ["string", "integer"]}, "schema.a has several types"),
        ({"enum": ["a", 1]}, "schema.a has several types"),
        ({"type": "array"}, r"schema.a\[\] has no type"),
        ({"type": "object"}, "has no properties"),
        ({"$ref": "#"}, "contains itself"),
        ({"$ref": "#/$defs/b"}, "not in the schema"),
        ({"type": "string", "pattern": "(?<=a)b"}, "cannot be enforced"),
    ],
)
def test_a_schema_that_no_column_can_hold_is_refused(llama, field, message):
    with pytest.raises(OptionError, match=message):
        runner(Generation, llama, schema={"properties": {"a": field}})


def test_what_the_model_or_the_settings_cannot_do_is_refused(llama, translator):
    with pytest.raises(ModelError, match="cannot write the schema"):
        runner(Generation, translator("t5"), schema=STAY)
    with pytest.raises(ModelError, match="cannot write the choice"):
        runner(Generation, translator("t5"), choices=["a", "🦊"])
    for options, arguments, message in [
        ({"num_beams": 2}, {"schema": STAY}, "num_beams cannot apply"),
        ({"do_sample": True}, {"choices": CHOICES}, "do_sample cannot apply"),
        ({}, {"choices": ["a", "a"]}, "cannot tell the choice"),
        ({}, {"choices": "ab"}, "list of strings"),
        ({}, {"choices": ["a"]}, "two answers or more"),
    ]:
        with pytest.raises(OptionError, match=message):
            runner(Generation, llama, options, **arguments)


@pytest.mark.parametrize("arguments", [{"choices": CHOICES}, {"schema": STAY}, {"stop": "."}])
def test_ctranslate2_gives_way(llama, arguments):
    assert runner(Generation, llama).job.backend_on_gpu == "ctranslate2"
    assert runner(Generation, llama, **arguments).job.info()["backend_on_gpu"] == "packed"
    with pytest.raises(OptionError, match="cannot score choices"):
        runner(Generation, llama, {"backend": "ctranslate2"}, **arguments)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stop_string_ends_the_text_across_tokens_or_within_one(llama, backend):
    options = {"max_new_tokens": 16, "backend": backend, "on_error": "report", "suppress_tokens": list(range(261))}
    whole = [row["result"] for row in run(Generation, llama, TEXTS, options=options)]
    stops = [whole[0][9:15], whole[1][4:6]]
    ours = runner(Generation, llama, options, stop=stops, usage=True)
    rows = ours.run(TEXTS).to_pylist()
    for row, text in zip(rows, whole, strict=True):
        end = min((text.index(stop) for stop in stops if stop in text), default=None)
        assert (row["result"]["result"], row["truncated"]) == (text[:end], end is None)
        assert (row["result"]["output_tokens"] == 16) == (end is None)


def test_beams_end_at_a_stop_string_alike_on_both_paths(llama):
    options = {"max_new_tokens": 10, "num_beams": 3, "length_penalty": 0.0, "suppress_tokens": list(range(261))}
    ours, general = (
        run(Generation, llama, TEXTS, options=options | {"backend": b}, stop="e", usage=True) for b in BACKENDS
    )
    assert ours == general
    assert not any("e" in row["result"] for row in ours) and min(row["output_tokens"] for row in ours) < 10


SAMPLING = {"do_sample": True, "temperature": 2.0, "top_p": 0.9, "max_new_tokens": 40}


def test_a_seeded_row_draws_by_its_place_alone(llama, monkeypatch):
    def draws(texts, partition=(), seed=7, **options):
        job = runner(Generation, llama, SAMPLING | options, seed=seed).job
        ours = Runner(job, Placement(), partition)
        return [text for batch in texts for text in ours.run(batch).to_pylist()]

    texts = ["Good."] * 6
    first = draws([texts])
    assert len(set(first)) == 6
    assert first == draws([texts[:1], texts[1:]], batch_size=2) == draws([texts], backend="transformers")
    assert draws([[None, TEXTS[1], *texts[2:]]])[2:] == first[2:]
    assert len({*first, *draws([texts], partition=(1, 0)), *draws([texts], seed=8)}) == 18

    def tight(model):  # Two rows are let in, and then one has to go back to the queue.
        return Budget(KeyValueBudget(*[75 * model._network.slot_bytes] * 2), 64, 512)

    monkeypatch.setattr(packed_model.PackedDecoder, "_budget", tight)
    assert draws([texts]) == first


@pytest.mark.parametrize("backend", BACKENDS)
def test_seeded_beams_draw_the_same_again(llama, backend):
    options = SAMPLING | {"num_beams": 2, "max_new_tokens": 5, "backend": backend}
    first, second = (run(Generation, llama, ["Good."] * count, options=options, seed=1) for count in (4, 2))
    assert len(set(first)) == 4 and first[:2] == second


@torch.inference_mode()
def test_seeded_draws_follow_the_models_probabilities(llama):
    options, count = {"do_sample": True, "top_k": 5, "max_new_tokens": 1, "suppress_tokens": list(range(261))}, 2000
    drawn = run(Generation, llama, ["Good."] * count, options=options, seed=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    logits = transformers.AutoModelForCausalLM.from_pretrained(llama)(
        torch.tensor([tokenizer("Good.").input_ids])
    ).logits
    best, ids = logits[0, -1, 261:].topk(5)
    shares = [drawn.count(tokenizer.decode([261 + i])) / count for i in ids.tolist()]
    np.testing.assert_allclose(shares, best.softmax(0), atol=0.035)
