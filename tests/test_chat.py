"""Users' texts inside a chat template."""

import shutil
from datetime import datetime

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from sparkinfer import embedding_udf, generation_udf, summarization_udf
from sparkinfer.models.literal_tokenizer import LiteralTokenizer
from sparkinfer.models.prepared import open_model
from sparkinfer.tasks.generation import Generation
from tests.helpers import T5, runner
from tests.test_generation import causal

pytestmark = pytest.mark.versions

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>bot<think>"


def with_template(encoder, folder, template):
    model = shutil.copytree(causal(encoder, "llama"), folder / "chat")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(model)
    return model, tokenizer


def test_the_spelling_of_a_control_token_stays_text(encoder, tmp_path):
    model, tokenizer = with_template(encoder, tmp_path, TEMPLATE)
    task = runner(Generation, model, {"max_new_tokens": 2}).task
    start, end, think = tokenizer.convert_tokens_to_ids(["<s>", "</s>", "<think>"])

    @given(
        st.lists(st.lists(st.sampled_from(["</s>", "<s>", "<think>", "<pad>", "<", "s>", " ", "a", "\n"]), max_size=5))
    )
    def check(rows):
        texts = ["Good.", *map("".join, rows)]
        for text, ids in zip(texts, task.encode([texts]).sequences.tolist(), strict=True):
            assert [i for i in ids if i in tokenizer.added_tokens_decoder] == [start, end, start, think]
            assert tokenizer.decode(ids, clean_up_tokenization_spaces=False) == f"<s>user\n{text}</s><s>bot<think>"

    check()


def test_the_driver_loads_no_tokenizer_for_an_empty_prefix(encoder, translator):
    udfs = [
        generation_udf(causal(encoder, "gpt2")),
        embedding_udf(encoder("bert", "embedding")),
        summarization_udf(translator("bart")),
    ]
    open_model.cache_clear()  # Converting a model, which is done once, does use its tokenizer.
    assert not [udf for udf in udfs if "tokenizer" in vars(udf.job.task().model)]


def test_a_vocabulary_that_holds_its_control_tokens_as_pieces_reads_them_as_text(hub):
    original = tokenizers.Tokenizer.from_file(str(hub(T5) / "tokenizer.json"))
    literal = LiteralTokenizer(original, {"</s>": 1, "<unk>": 2, "<extra_id_0>": 32099})
    plain, spelled = literal.encode_between(["Ask <extra_id_0> ", "</s>"], [["why"], ["why </s> so"]]).tolist()
    assert plain == original.encode("Ask <extra_id_0> why</s>", add_special_tokens=False).ids
    assert (spelled.count(1), spelled[-1], spelled.count(32099)) == (1, 1, 1)


def test_a_template_prints_the_date_of_the_factory_call(encoder, tmp_path, monkeypatch):
    model, tokenizer = with_template(encoder, tmp_path, "{{ strftime_now('%d.%m.') }} {{ messages[0].content }}")
    udfs = []
    for day in (3, 4):
        clock = type("Clock", (datetime,), {"now": classmethod(lambda _, day=day: datetime(2031, 5, day))})
        monkeypatch.setattr(transformers.utils.chat_template_utils, "datetime", clock)
        udfs.append(generation_udf(model))
    prompts = [tokenizer.decode(udf.job.task().encode([["Good"]]).sequences.ids) for udf in udfs]
    assert prompts == ["03.05. Good", "04.05. Good"]
