import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from sparkinfer.models.word_cache import WordCache, splits_at_spaces
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.translation import Translation
from tests.helpers import MINILM, NER, runner
from tests.tiny import SENTENCES

PARTS = [*"aΣ İ北,😀\n\t\x00\xa0\u200b\u0301\u0323", "  ", "Köln", "[SEP]", "</s>", "unaffable", "x" * 120]
TEXTS = st.lists(st.lists(st.sampled_from(PARTS) | st.text(max_size=3), max_size=20).map("".join), min_size=1)


@pytest.mark.parametrize("name", [NER, MINILM])
def test_tokenizing_word_by_word_changes_no_token_or_offset(hub, name):
    backend = transformers.AutoTokenizer.from_pretrained(hub(name)).backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    assert splits_at_spaces(backend)
    cache = WordCache(backend)

    @given(TEXTS)
    def check(texts):
        tokens, offsets = cache.encode(texts, with_offsets=True)
        expected = backend.encode_batch(texts, add_special_tokens=False)
        assert tokens.tolist() == [e.ids for e in expected]
        assert offsets.tolist() == [list(span) for e in expected for span in e.offsets]

    check()
    backend.add_tokens([tokenizers.AddedToken("New York")])
    assert not splits_at_spaces(backend)


@pytest.mark.parametrize("family", ["marian", "m2m_100"])
def test_sentencepiece_vocabularies_match_transformers(translator, family):
    ours = runner(Translation, translator(family), target_lang="fr").task.model.tokenizer
    reference = transformers.AutoTokenizer.from_pretrained(translator(family))
    texts = [*SENTENCES, "a</s>b <pad> ☃", " "]
    assert ours.encode(texts).tolist() == [reference.encode(text, add_special_tokens=False) for text in texts]


def test_a_tokenizer_that_exists_only_in_python_still_works(encoder, tmp_path):
    network = transformers.AutoModel.from_config(
        transformers.AutoConfig.from_pretrained(encoder("distilbert", "embedding"), vocab_size=384)
    ).eval()
    network.save_pretrained(tmp_path)
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.save_pretrained(tmp_path)
    ours = runner(Embedding, tmp_path)
    expected = network(**tokenizer("Déjà vu.", return_tensors="pt"))[0].mean(1).detach()
    assert ours.task.spec.tokenizer.kind == "transformers"
    np.testing.assert_allclose(ours.run(["Déjà vu."]).to_pylist(), expected, atol=1e-5)
