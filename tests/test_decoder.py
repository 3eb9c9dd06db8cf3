"""Our decoder against `generate`, on tiny models: every architecture, and random settings, lengths and caches."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkinfer import DeviceError
from sparkinfer.backends import registry
from sparkinfer.backends.base import Placement, Request
from sparkinfer.backends.key_value_budget import KeyValueBudget
from sparkinfer.backends.packed.decoder.scheduler import Budget, Scheduler
from sparkinfer.backends.packed.decoder.settings import Settings
from sparkinfer.backends.packed.layers.feed_forward import FeedForward
from sparkinfer.runner.job import plan
from sparkinfer.sequences import Sequences
from sparkinfer.tasks.generation import Generation
from tests.helpers import generate, run, runner, unload_all
from tests.tiny import SENTENCES

pytestmark = pytest.mark.versions

SETTINGS = st.fixed_dictionaries(
    {"max_new_tokens": st.integers(1, 14), "num_beams": st.sampled_from([1, 2, 3, 4])},
    optional={
        "length_penalty": st.sampled_from([-0.5, 0.0, 0.6, 2.0]),
        "early_stopping": st.sampled_from([True, False, "never"]),
        "min_new_tokens": st.integers(0, 8),
        "min_length": st.integers(0, 14),
        "repetition_penalty": st.sampled_from([0.7, 1.3]),
        "no_repeat_ngram_size": st.integers(1, 3),
        "encoder_no_repeat_ngram_size": st.integers(1, 2),
        "renormalize_logits": st.booleans(),
        "forced_bos_token_id": st.just(61),
        "forced_eos_token_id": st.just(62),
        # Before version 5, generate applies this to the first beam only.
        **({"encoder_repetition_penalty": st.sampled_from([0.6, 1.5])} if transformers.__version__ >= "5" else {}),
    },
)


class Pair:
    """One model, as our decoder and as transformers' network."""

    def __init__(self, folder):
        job = plan(Generation, folder, {"precision": "float32"})
        assert job.backend == "packed", job.backend_reason
        self.ours = registry.load(registry.BACKENDS["packed"], job.setup(job.task(), Placement()))._network
        kind = transformers.AutoModelForSeq2SeqLM if self.ours.has_encoder else transformers.AutoModelForCausalLM
        self.theirs = kind.from_pretrained(folder)
        declared = self.theirs.generation_config
        self.base = {"decoder_start_token_id": declared.decoder_start_token_id, "eos_token_id": declared.eos_token_id}

    @torch.inference_mode()
    def scheduler(self, rows, given, slots=10_000, beams=64, tokens_a_pass=512):
        budget = Budget(KeyValueBudget(*[slots * self.ours.slot_bytes] * 2), beams, tokens_a_pass)
        return Scheduler(self.ours, Sequences.of(rows), Settings.of(self.base | given), budget)

    @torch.inference_mode()
    def run(self, rows, given, **budget):
        return self.scheduler(rows, given, **budget).run()

    @torch.inference_mode()
    def generate(self, rows, given):
        self.theirs.generation_config = transformers.GenerationConfig(**self.base | given, pad_token_id=3)
        outputs = []
        for row in rows:
            ids = torch.tensor([row])
            written = self.theirs.generate(ids, attention_mask=torch.ones_like(ids))[0]
            written = written[1 if self.ours.has_encoder else len(row) :].tolist()
            # Version 4.50 pads a beam that has ended.
            ends = np.flatnonzero(np.isin(written, self.theirs.generation_config.eos_token_id))
            outputs.append(written[: ends[0] + 1] if len(ends) else written)
        return outputs


pair = cache(Pair)


def random_rows(seed, lengths):
    random = np.random.default_rng(seed)
    return [random.integers(4, 100, length).tolist() for length in sorted(lengths, reverse=True)]


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, None) for family in ("t5", "flan-t5", "mt5", "marian", "m2m_100", "mbart", "bart", "pegasus")),
        *((family, {}) for family in ("gpt2", "llama", "qwen2", "qwen3", "gemma")),
        # Version 4 ignores this scale, so there the check on loading would pass the model to transformers.
        ("gpt2", {"scale_attn_by_inverse_layer_idx": transformers.__version__ >= "5", "tie_word_embeddings": False}),
        ("mistral", {"sliding_window": 5}),
    ],
)
def test_each_architecture_writes_what_generate_writes(translator, encoder, family, config):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")
    model = pair(translator(family) if config is None else encoder(family, "causal", **config))
    rows = random_rows(0, [40, 17, 17, 2, 1])
    rows[1][3] = 1  # Padding, for some.
    for given_ in ({"repetition_penalty": 1.5}, {"num_beams": 3, "min_new_tokens": 18}):
        given_["max_new_tokens"] = 20
        assert model.run(rows, given_, beams=6, tokens_a_pass=24) == model.generate(rows, given_)


@pytest.mark.parametrize("family", ["marian", "llama"])
@settings(max_examples=40)
@given(SETTINGS, st.lists(st.integers(1, 12), min_size=1, max_size=4), st.integers(0, 99), st.data())
def test_the_search_equals_generates_for_any_settings_and_cache(
    translator, encoder, family, given_, lengths, seed, data
):
    model = pair(translator(family) if family == "marian" else encoder(family, "causal"))
    rows = random_rows(seed, lengths)
    for row in rows[1:]:
        shared = data.draw(st.integers(0, len(row)))
        row[:shared] = rows[0][:shared]
    # Random tokens would never come up. These do, so that the bans and the end tokens take effect.
    likely = [
        token for token in model.run(rows[:1], {"max_new_tokens": 8, "eos_token_id": []})[0] if token not in (61, 62)
    ] or [5]
    some = st.lists(st.sampled_from(likely), min_size=1, max_size=2, unique=True)
    runs = st.builds(
        lambda start, size: likely[start : start + size], st.integers(0, len(likely) - 1), st.integers(1, 3)
    )
    lists = {"eos_token_id": some, "suppress_tokens": some, "begin_suppress_tokens": some}
    given_ = given_ | data.draw(
        st.fixed_dictionaries({}, optional=lists | {"bad_words_ids": st.lists(runs, min_size=2, max_size=3)})
    )
    least = max(lengths) + given_["num_beams"] * given_["max_new_tokens"]
    budget = {
        "slots": data.draw(st.integers(least, 3 * least)),
        "beams": data.draw(st.integers(1, 12)),
        "tokens_a_pass": data.draw(st.integers(1, 30)),
    }
    assert model.run(rows, given_, **budget) == model.generate(rows, given_)


def watch(scheduler, name):
    """The arguments of each call of one of its passes."""
    calls, method = [], getattr(scheduler._passes, name)
    setattr(scheduler._passes, name, lambda *arguments: calls.append(arguments) or method(*arguments))
    return calls


@torch.inference_mode()
def test_a_shared_prefix_is_computed_and_stored_once(encoder):
    model, endless = pair(encoder("llama", "causal")), {"max_new_tokens": 3, "eos_token_id": []}
    first, second = random_rows(1, [30, 20])
    rows = [[*prefix, 10 + number, 5, 6] for number in range(6) for prefix in (first, second)]
    # Without sharing, these slots would hold two of the prompts.
    scheduler = model.scheduler(rows, endless, slots=30 + 20 + 12 * 5 + 1)
    prompts, steps = watch(scheduler, "read_prompts"), watch(scheduler, "step")
    assert scheduler.run() == model.generate(rows, endless)
    assert sum(len(unread.ids) - unread.start for (call,) in prompts for unread in call) == 30 + 20 + 12 * 2
    assert [len(ids) for ids, *_ in steps] == [12, 12, 12]


@torch.inference_mode()
def test_an_input_that_ends_makes_room_for_one_that_waits(translator):
    model, rows, given_ = pair(translator("marian")), random_rows(1, [9] * 24), {"max_new_tokens": 14}
    scheduler = model.scheduler(rows, given_, beams=4)
    steps = watch(scheduler, "step")
    lengths = list(map(len, scheduler.run()))
    sizes = [len(ids) for ids, *_ in steps]
    assert min(lengths) < max(lengths)
    assert sizes[0] == 4 and sizes == sorted(sizes, reverse=True) and sum(sizes) == sum(lengths)


@torch.inference_mode()
def test_outputs_that_outgrow_the_cache_wait_their_turn(translator):
    model, rows = pair(translator("marian")), random_rows(2, [5] * 4)
    given_ = {"max_new_tokens": 60, "eos_token_id": [], "num_beams": 2}
    scheduler = model.scheduler(rows, given_, slots=300)
    sources = watch(scheduler, "encode")
    assert scheduler.run() == model.run(rows, given_)
    assert sum(len(call) for (call,) in sources) > len(rows)
    assert scheduler._cache.free == scheduler._cache.capacity == 300


def test_only_a_row_that_cannot_fit_by_itself_fails(encoder, monkeypatch):
    ours = runner(Generation, encoder("llama", "causal"), {"max_new_tokens": 4, "on_error": "report"})
    texts = ["Good.", SENTENCES[5], "Who?"]
    expected = ours.run(texts).to_pylist()
    size = 20 * pair(encoder("llama", "causal")).ours.slot_bytes
    monkeypatch.setattr(KeyValueBudget, "of", lambda _: KeyValueBudget(size // 2, size))
    rows = ours.run(texts).to_pylist()
    assert rows[::2] == expected[::2]
    assert "for keys and values. Lower max_length" in rows[1]["error"]


@pytest.mark.parametrize("backend", ["transformers", "ctranslate2"])
def test_the_other_backends_size_their_batches_for_the_outputs_too(encoder, monkeypatch, backend):
    folder = encoder("llama", "causal")
    cache = pair(folder).ours.new_cache(1)
    token_bytes = cache.keys[:, 0].numel() * 2 * 4
    monkeypatch.setattr(KeyValueBudget, "of", lambda _: KeyValueBudget(*[200 * token_bytes] * 2))
    job = plan(Generation, folder, {"backend": backend})
    loaded = registry.load(registry.BACKENDS[backend], job.setup(job.task(), Placement()))
    assert loaded.limits(Request(64, {"max_new_tokens": 25})) == (100, 4)


@pytest.mark.parametrize(
    "given_",
    [
        {"top_k": 0},
        {"temperature": 0.5, "top_k": 5},
        {"top_p": 0.3, "repetition_penalty": 2.0},
        {"temperature": 0.4, "min_p": 0.2},
        {"typical_p": 0.2, "top_k": 0},
        *[{"num_beams": 2, "temperature": 0.5, "top_k": 6}] * (transformers.__version__ >= "5"),
    ],
)
@torch.inference_mode()
def test_samples_are_spread_as_generates_are(encoder, given_):
    model, count = pair(encoder("llama", "causal")), 3000
    given_ = {"do_sample": True, "max_new_tokens": 1, **given_}
    torch.manual_seed(0)
    ours = np.ravel(model.run([[7, 8, 9]] * count, given_, beams=count))
    model.theirs.generation_config = transformers.GenerationConfig(**model.base | given_, pad_token_id=3)
    theirs = model.theirs.generate(torch.tensor([[7, 8, 9]] * count))[:, -1].numpy()
    a, b = (np.bincount(tokens, minlength=400) for tokens in (ours, theirs))
    drawn = a + b > 0
    # Pearson's test that two samples have one source, at five standard deviations.
    assert drawn.sum() > 1
    assert ((a - b)[drawn] ** 2 / (a + b)[drawn]).sum() < drawn.sum() + 5 * (2 * drawn.sum()) ** 0.5


def test_a_setting_that_the_search_lacks_takes_the_general_path(translator):
    info = plan(Generation, translator("marian", exponential_decay_length_penalty=(2, 1.5)), {}).info()
    assert info["backend"] == "transformers"
    assert "lacks the setting exponential_decay_length_penalty" in info["backend_reason"]


def test_a_decoder_that_disagrees_with_the_model_gives_way(translator, monkeypatch, caplog):
    unload_all()
    folder, texts = translator("marian"), SENTENCES[:2]
    monkeypatch.setattr(FeedForward, "__call__", lambda self, x: x)
    with pytest.raises(DeviceError, match="differ from the model's"):
        run(Generation, folder, texts, options={"backend": "packed"})
    assert run(Generation, folder, texts, options={"max_new_tokens": 6}) == generate(folder, texts, max_new_tokens=6)
    assert "Running the transformers backend on cpu instead" in caplog.text
    unload_all()
