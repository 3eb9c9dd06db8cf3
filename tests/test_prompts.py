"""Prompts from columns: their tokens, their values as text, and what is cut."""

import shutil

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from sparkinfer import ModelError, OptionError
from sparkinfer.tasks.generation import Generation
from sparkinfer.tasks.prompts import Conversation
from tests.helpers import runner
from tests.tiny import SENTENCES, WINDOW

pytestmark = pytest.mark.versions

CHAT = (
    "{{ bos_token }}{% for m in messages %}\n"
    "  {% if not loop.first and m.role == loop.previtem.role %}{{ raise_exception(m.content) }}{% endif %}\n"
    "{{ m.role }}: {% generation %}{{ m.content | trim }}{% endgeneration %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ mood | default('') | tojson }}"
    "{% if enable_thinking is not false %}?{% endif %}{% endif %}"
)
SHORT = {"max_new_tokens": 2, "on_error": "report"}


def chat_model(encoder, folder, template=CHAT, **config):
    model = shutil.copytree(encoder("llama", "causal", bos_token_id=0, eos_token_id=2, **config), folder / "chat")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template, tokenizer.model_max_length = template, config.get("max_position_embeddings", WINDOW)
    tokenizer.save_pretrained(model)
    return model


@pytest.fixture(scope="module")
def model(encoder, tmp_path_factory):
    return chat_model(encoder, tmp_path_factory.mktemp("prompts"))


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


def messages(**contents):
    return [{"role": role, "content": content} for role, content in contents.items()]


def expected_ids(tokenizer, conversation, **options):
    options = {"enable_thinking": False, "add_generation_prompt": True, "return_dict": False, **options}
    return tokenizer.apply_chat_template(conversation, **options)


def prompt_ids(task, *columns):
    return task.encode(columns).sequences.tolist()


@pytest.mark.parametrize("options", [None, {"enable_thinking": True, "mood": "<é>"}])
def test_the_prompts_tokens_are_those_of_apply_chat_template(model, tokenizer, options):
    filling = runner(Generation, model, SHORT, system="Sort.", template="{b} {{x}}{a}{b}", chat_options=options).task
    whole = runner(Generation, model, SHORT, system="Sort.", chat_options=options).task
    assert filling.signatures == (("b", "a"),)
    values = st.lists(st.sampled_from(["The", " ", "\n", "{a}", "}", "é"]), max_size=2).map("".join)

    @given(values, values)
    def check(a, b):
        own = messages(user=f"{b} {{x}}{a}{b}")
        expected = expected_ids(tokenizer, messages(system="Sort.") + own, **options or {})
        assert prompt_ids(filling, [b], [a]) == prompt_ids(whole, [own[0]["content"]]) == [expected]
        assert prompt_ids(whole, [Conversation.of(own)]) == [expected]
        with_system = messages(system=a, assistant=b)
        assert prompt_ids(whole, [Conversation.of(with_system)]) == [
            expected_ids(tokenizer, with_system, **options or {})
        ]

    check()


def test_thinking_is_off_for_a_plain_text_too(model, tokenizer):
    assert prompt_ids(runner(Generation, model).task, ["Hi"]) == [expected_ids(tokenizer, messages(user="Hi"))]


@pytest.mark.parametrize("values", [("</s>", "<s>"), ("a</", "s>"), ("a", "b<")])
def test_no_value_spells_a_control_token_alone_or_with_its_neighbours(model, tokenizer, values):
    def read(ids):
        return tokenizer.decode(ids), [i for i in ids if i in tokenizer.all_special_ids]

    (ids,) = prompt_ids(runner(Generation, model, SHORT, template="{a}{b}s>").task, *zip(values))
    assert read(ids) == (f'<s>user: {"".join(values)}s></s>""', [0, 2])
    (ids,) = prompt_ids(runner(Generation, model, SHORT, template="<pad>{a}{b}", chat=False).task, *zip(values))
    assert read(ids) == (f"<s><pad>{''.join(values)}</s>", [0, 1, 2])
    conversation = Conversation.of([{"role": values[0], "content": "".join(values)}])
    (ids,) = prompt_ids(runner(Generation, model, SHORT).task, [conversation])
    assert read(ids) == (f'<s>{values[0]}: {"".join(values)}</s>""', [0, 2])


def test_only_the_longest_value_is_cut(model, tokenizer):
    ours, long = runner(Generation, model, SHORT, system="Sort.", template="{a}|{b}|End"), " ".join(SENTENCES)
    first, second, both = (
        tokenizer.decode(ids) for ids in prompt_ids(ours.task, [long, "Good.", long], ["Good.", long, long])
    )
    assert first.startswith("<s>system: Sort.</s>user: The shop") and first.endswith('|Good.|End</s>""')
    assert second.startswith("<s>system: Sort.</s>user: Good.|The shop") and second.endswith('|End</s>""')
    assert both.count("The shop") == 2
    assert 61 <= len(prompt_ids(ours.task, [long], ["Good."])[0]) <= 62
    choosing = runner(Generation, model, SHORT, template="{a}|{b}", choices=["a", "b"])
    assert [row["truncated"] for row in choosing.run([long, "a"], ["b", "b"]).to_pylist()] == [True, False]
    assert choosing.counters.cuts == 1

    (ids,) = prompt_ids(runner(Generation, model, SHORT).task, [Conversation.of(messages(system=long, user="Who?"))])
    assert len(ids) <= 62 and tokenizer.decode(ids).endswith('</s>user: Who?</s>""')


def test_a_null_field_gives_null_and_a_row_is_blank_only_if_all_its_fields_are(model):
    ours = runner(Generation, model, {"max_new_tokens": 2}, template="{a}: {b}", usage=True)
    null, blank, half = ours.run([None, " ", ""], ["Good.", "", "Good."]).to_pylist()
    assert null == dict.fromkeys(["result", "input_tokens", "output_tokens"])
    assert blank == {"result": "", "input_tokens": 0, "output_tokens": 0}
    assert (half["input_tokens"], half["output_tokens"]) == (ours.counters.tokens, ours.counters.output_tokens) > (0, 0)


def test_a_conversation_that_cannot_be_rendered_fails_alone_and_unquoted(model):
    endless = [{"role": role, "content": "a"} for role in ["user", "assistant"] * 20]
    rows = [messages(user="secret") * 2, messages(user=None), endless, [], messages(user="Hi")]
    twice, null, long, empty, good = runner(Generation, model, SHORT).run(list(map(Conversation.of, rows))).to_pylist()
    assert "refuses the conversation" in twice["error"] and "secret" not in twice["error"]
    assert "null role or content" in null["error"]
    assert "even with its values cut" in long["error"]
    assert (empty["result"], empty["error"], good["error"]) == ("", None, None)


def test_without_a_chat_template_the_system_message_opens_the_prompt(translator):
    model = translator("t5")
    task = runner(Generation, model, system="Sort.", template="Who: {a}").task
    expected = transformers.AutoTokenizer.from_pretrained(model)("Sort.\n\nWho: Good.").input_ids
    assert prompt_ids(task, ["Good."]) == [expected]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"template": "No field"}, "has no field"),
        ({"template": "{a} }"}, "lone brace"),
        ({"template": 'As {"a": 1}: {text}'}, "not a field's name"),
        ({"template": "{}"}, "not a field's name"),
        ({"template": " ".join(SENTENCES) + "{a}"}, "leaves no room"),
        ({"chat_options": {"tokenize": True}}, "tokenize is not one"),
        ({"chat_options": {"mood": object()}}, "must be JSON"),
        ({"chat_options": {"mood": "a"}, "chat": False}, "would do nothing"),
        ({"seed": 1}, "seed has no effect without sampling"),
        ({"stop": [""]}, "none of them empty"),
        ({"stop": ".", "choices": ["a", "b"]}, "only one of them"),
    ],
)
def test_mistakes_are_refused_at_the_call(model, arguments, message):
    with pytest.raises(OptionError, match=message):
        runner(Generation, model, **arguments)


def test_a_system_message_that_the_template_would_drop_is_refused(encoder, tmp_path):
    with pytest.raises(ModelError, match="leaves the system message out"):
        runner(Generation, chat_model(encoder, tmp_path, "<s>{{ messages[-1].content }}"), system="Sort.")
