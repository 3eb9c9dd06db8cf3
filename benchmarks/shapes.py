"""Models of real shapes with random weights, and made-up text of real lengths, for machines with no downloads."""

from functools import cache

import numpy as np
import tokenizers
import torch
import transformers

# Median words and the spread of their logarithm: news sentences (WMT14) and film reviews (IMDb).
LENGTHS = {"sentences": (19, 0.55), "reviews": (185, 0.6)}
_SYLLABLES = [c + v for c in ["", *"bcdfghlmnprstvw"] for v in ["a", "e", "i", "o", "u", "an", "er", "is"]]


@cache
def _lexicon():
    drawn = np.random.default_rng(0).choice(_SYLLABLES, (60000, 3))
    return np.array(["".join(parts[: 1 + (i > 40) + (i > 3000)]) for i, parts in enumerate(drawn.tolist())])


def texts(kind, count, seed):
    """Distinct rows of words with Zipf's frequencies."""
    lexicon = _lexicon()
    random = np.random.default_rng(seed)
    median, spread = LENGTHS[kind]
    sizes = np.clip(random.lognormal(np.log(median), spread, count).astype(int), 4, 1000)
    drawn = lexicon[np.exp(random.uniform(0, np.log(len(lexicon)), sizes.sum())).astype(int)].tolist()
    ends = sizes.cumsum()
    return [" ".join(drawn[end - size : end]).capitalize() + "." for size, end in zip(sizes, ends, strict=True)]


def _tokenizer(single, names):
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.BertNormalizer()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    specials = {"pad_token": "[PAD]", "eos_token": "[SEP]", "cls_token": "[CLS]", "unk_token": "[UNK]"}
    trainer = tokenizers.trainers.WordPieceTrainer(
        vocab_size=8000, special_tokens=list(specials.values()), show_progress=False
    )
    backend.train_from_iterator([*texts("sentences", 20000, 0), "translate English to French:"], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=single, pair=f"{single} $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=512, model_input_names=names, **specials
    )


def bert_base(folder):
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(transformers.BertConfig()).save_pretrained(folder)
    _tokenizer("[CLS] $A [SEP]", ["input_ids", "token_type_ids", "attention_mask"]).save_pretrained(folder)
    return folder


def deberta_v3_base(folder):
    """With BERT's tokenizer, so that it reads real text in about as many tokens as its own would."""
    torch.manual_seed(0)
    config = transformers.DebertaV2Config(
        hidden_size=768,
        intermediate_size=3072,
        num_hidden_layers=12,
        num_attention_heads=12,
        relative_attention=True,
        share_att_key=True,
        pos_att_type=["p2c", "c2p"],
        position_buckets=256,
        position_biased_input=False,
        norm_rel_ebd="layer_norm",
    )
    transformers.DebertaV2ForSequenceClassification(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased").save_pretrained(folder)
    return folder


def marian(folder):
    """As opus-mt-en-fr."""
    sizes = {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}
    return _translator(folder, "marian", sizes, d_model=512, vocab_size=59514, activation_function="swish")


def nllb_600m(folder):
    sizes = {"layers": 12, "attention_heads": 16, "ffn_dim": 4096}
    return _translator(folder, "m2m_100", sizes, d_model=1024, vocab_size=256206)


def _translator(folder, model_type, sizes, **settings):
    """With T5's tokenizer, to read real text. Random weights hardly ever end, so all outputs have one length."""
    torch.manual_seed(0)
    both_sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2, "forced_eos_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, scale_embedding=True, **both_sides, **tokens, **settings)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained(folder)
    return folder


def t5_base(folder):
    torch.manual_seed(0)
    task = {"prefix": "translate English to French: ", "num_beams": 4, "early_stopping": True}
    config = transformers.T5Config(
        d_model=768,
        d_ff=3072,
        num_layers=12,
        num_heads=12,
        decoder_start_token_id=0,
        task_specific_params={"translation_en_to_fr": task},
    )
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    _tokenizer("$A [SEP]", ["input_ids", "attention_mask"]).save_pretrained(folder)
    return folder
