"""Summaries and free generation."""

import shutil

import pytest
import torch
import transformers

from sparkinfer import ModelError, OptionError
from sparkinfer.tasks.generation import Generation
from sparkinfer.tasks.summarization import Summarization
from tests.helpers import T5, generate, run, runner
from tests.tiny import SENTENCES

TEXTS = [*SENTENCES[:5], "a"]
CHAT = "{% for m in messages %}<s>{{ m.role }}: {{ m.content | trim }}</s>{% endfor %}<s>bot:"


def causal(encoder, family):
    shape = {} if family == "gpt2" else {"num_key_value_heads": 1}
    return encoder(family, "causal", bos_token_id=0, eos_token_id=2, **shape)


@torch.inference_mode()
def continuations(model, prompts, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    prompts = [tokenizer(p).input_ids if isinstance(p, str) else p for p in prompts]
    outputs = [network.generate(torch.tensor([p]), do_sample=False, **settings)[0, len(p) :] for p in prompts]
    return tokenizer.batch_decode(outputs, skip_special_tokens=True)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2"])
@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, "ctranslate2"),
        ({"repetition_penalty": 1.7}, "transformers"),
        ({"no_repeat_ngram_size": 2}, "transformers"),
    ],
)
def test_causal_models_give_only_the_new_text(encoder, family, options, backend):
    model, options = causal(encoder, family), {"max_new_tokens": 8, **options}
    expected = continuations(model, TEXTS, **options)
    assert len(set(expected)) > 1
    assert run(Generation, model, TEXTS, options=options, on="packed") == expected
    assert run(Generation, model, TEXTS, options=options | {"backend": backend}) == expected


def test_a_chat_template_is_applied_and_sampling_is_off_by_default(encoder, tmp_path):
    model = shutil.copytree(causal(encoder, "llama"), tmp_path / "chat")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(model)
    transformers.GenerationConfig(do_sample=True, temperature=9.0, eos_token_id=2).save_pretrained(model)
    texts, options = [f" {text[:30]} " for text in TEXTS], {"max_new_tokens": 8}
    chats = [[{"role": "user", "content": text}] for text in texts]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]
    assert run(Generation, model, texts, options=options, on="packed") == continuations(model, prompts, **options)
    assert run(Generation, model, texts, options=options, chat=False) == continuations(model, texts, **options)

    encoded = runner(Generation, model, options).task.encode([[" ".join(SENTENCES)]])
    assert encoded.cut.all()
    assert len(encoded.sequences.ids) == 64 - 8
    assert tokenizer.decode(encoded.sequences.ids).startswith("<s>user: The shop")
    assert tokenizer.decode(encoded.sequences.ids).endswith("</s><s>bot:")


def test_a_long_text_to_continue_keeps_its_end(encoder):
    task = runner(Generation, causal(encoder, "gpt2")).task
    assert task.model.tokenizer.decode(task.encode([[" ".join(SENTENCES)]]).sequences.tolist())[0].endswith("heures.")


def test_an_encoder_decoder_generates_from_the_prompt(translator):
    options = {"max_new_tokens": 9}
    ours = run(Generation, translator("t5"), TEXTS, options=options, on="packed")
    assert ours == generate(translator("t5"), TEXTS, **options)


def test_t5_summarises_with_the_settings_that_it_declares(hub):
    text = " ".join(SENTENCES[:6])
    declared = transformers.AutoConfig.from_pretrained(hub(T5)).task_specific_params["summarization"]
    expected = generate(hub(T5), [declared.pop("prefix") + text], **declared)
    assert run(Summarization, hub(T5), [text], on="packed") == expected


def test_a_long_text_is_summarised_in_even_parts(translator):
    model, sentence = translator("bart"), "The shop opens at nine."
    ours = runner(Summarization, model)
    room = 62 // len(ours.task.model.tokenizer.encode([sentence]).ids)
    parts = [" ".join([sentence] * count) for count in (room // 2 + 1, (room + 1) // 2)]
    assert ours.run([" ".join(parts)]).to_pylist() == [" ".join(generate(model, parts))]


def test_what_cannot_be_done_is_refused(encoder):
    with pytest.raises(ModelError, match="needs an encoder-decoder"):
        runner(Summarization, causal(encoder, "gpt2"))
    with pytest.raises(OptionError, match="leave room for a prompt"):
        runner(Generation, causal(encoder, "gpt2"), {"max_new_tokens": 64})


@pytest.mark.parametrize("task", [Generation, Summarization])
def test_equal_prompts_are_sampled_apart(translator, task):
    torch.manual_seed(0)
    drawn = run(task, translator("t5"), ["Good."] * 20, options={"do_sample": True, "temperature": 3.0})
    assert len(set(drawn)) > 15


@pytest.mark.parametrize("options", [{}, {"min_length": 20}])
def test_a_text_too_short_for_the_minimum_length_is_its_own_summary(hub, options):
    short, long = " The meeting was moved to Friday.\n", " ".join(SENTENCES[:6])
    ours = runner(Summarization, hub(T5), options)
    first, summary, last = ours.run([short, long, "Good."]).to_pylist()
    assert (first, last) == (short.strip(), "Good.")
    assert len(summary) < len(long)
    assert ours.run([short]).to_pylist() == [first]
    assert ours.counters.cuts == 0


def test_without_a_minimum_length_a_short_text_goes_to_the_model(translator):
    assert run(Summarization, translator("bart"), TEXTS[:2]) == generate(translator("bart"), TEXTS[:2])
