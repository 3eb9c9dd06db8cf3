"""Tiny models with random weights and real tokenizers, made without a download."""

import json
import re
import zlib
from pathlib import Path

import sentencepiece
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

SENTENCES = [
    "The shop opens at nine.",
    "Bring your card, and leave the dogs outside!",
    "Wojciechowski visited Ouagadougou in May 2021.",
    "AT&T isn't buying Müller-Thurgau GmbH (yet).",
    "Good.",
    "A long, slow and quite joyless film that very few people will want to sit through twice.",
    "Who wrote the letter?",
    "Die Bürgermeisterin von Köln besuchte Zürich.",
    "Президент посетил Москву, затем Санкт-Петербург.",
    "奧巴馬訪問了北京和上海。",
    "Zebras quickly vex the jaded fox; 3456789 times.",
    "Le café ferme à six heures.",
]
NER_LABELS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
WINDOW = 64

HEADS = {
    "sequence": transformers.AutoModelForSequenceClassification,
    "token": transformers.AutoModelForTokenClassification,
    "span": transformers.AutoModelForQuestionAnswering,
    "embedding": transformers.AutoModel,
    "masked": transformers.AutoModelForMaskedLM,
    "causal": transformers.AutoModelForCausalLM,
}
_TOKENIZER_OF = {
    "roberta": "bytes",
    "gpt2": "bytes",
    "llama": "bytes",
    **dict.fromkeys(("qwen2", "qwen3", "gemma", "mistral", "bart", "modernbert", "mpnet"), "bytes"),
    "xlm-roberta": "pieces",
    "camembert": "pieces",
    **dict.fromkeys(("gemma2", "gemma3_text"), "pieces"),
}
_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_AS_PUBLISHED = {
    "deberta-v2": {
        "relative_attention": True,
        "share_att_key": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": 16,
        "position_biased_input": False,
        "norm_rel_ebd": "layer_norm",
        "pooler_hidden_size": 32,
    },
    "modernbert": {"local_attention": 8, **{f"{name}_token_id": 2 for name in ("bos", "eos", "cls", "sep")}},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48},
    **dict.fromkeys(("llama", "mistral", "qwen2", "gemma"), _GROUPED),
    "t5": {"d_kv": 16, "d_ff": 48},
    "qwen3": _GROUPED | {"head_dim": 16},
}
"""What a family's default configuration lacks of its much-used models, at a tiny size."""


def wordpiece(types):
    """Its vocabulary is written out, since the library's trainer gives another one on each run."""
    specials = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    text = " ".join(SENTENCES)
    pieces = {word[i : i + 3] for word in re.findall("[a-zA-Zа-яА-Я]+", text) for i in range(0, len(word), 3)}
    pieces = sorted((pieces | set(text)) - {" "})
    vocabulary = [*specials.values(), *pieces, *(f"##{piece}" for piece in pieces)]
    backend = tokenizers.Tokenizer(models.WordPiece({t: i for i, t in enumerate(vocabulary)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=False)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return _wrap(backend, specials, types)


def roberta_style(kind):
    """Byte-level BPE as RoBERTa has it, or pieces that hold their leading space, as XLM-R's do."""
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    specials = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer, backend.decoder, alphabet = (
            pre_tokenizers.Metaspace(),
            decoders.Metaspace(),
            [],
        )
    trainer = trainers.BpeTrainer(
        vocab_size=400 if kind == "bytes" else 200,
        special_tokens=[*specials.values()],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator(SENTENCES, trainer)
    backend.post_processor = processors.RobertaProcessing(
        ("</s>", 2), ("<s>", 0), trim_offsets=kind == "bytes", add_prefix_space=False
    )
    return _wrap(backend, specials, False)


def _wrap(backend, specials, types):
    names = ["input_ids", *["token_type_ids"] * types, "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=names, model_max_length=WINDOW, **specials
    )


def randomize(network, scale=0.15):
    """The default initialisation has zero biases and nearly constant outputs, which would hide faults."""
    for name, weight in network.named_parameters():
        if weight.requires_grad:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))  # The same on every version.
            is_gain = weight.ndim == 1 and name.endswith("weight")
            weight.data = torch.randn(weight.shape, generator=generator) * scale + is_gain
    return network.eval()


def encoder(folder: Path, family, head, labels=None, **config):
    kind = _TOKENIZER_OF.get(family)
    tokenizer = roberta_style(kind) if kind else wordpiece(types=family not in ("distilbert", "deberta-v2"))
    labels = labels or (NER_LABELS if head == "token" else ["no", "maybe", "yes"][: 2 if head == "span" else 3])
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "hidden_dim" if family == "distilbert" else "intermediate_size": 48,
        "max_position_embeddings": WINDOW + 2 * (family in ("roberta", "xlm-roberta", "camembert", "mpnet")),
        "pad_token_id": tokenizer.pad_token_id,
        "id2label": dict(enumerate(labels)),
        "label2id": {label: i for i, label in enumerate(labels)},
    }
    network = HEADS[head].from_config(
        transformers.AutoConfig.for_model(family, **shape | _AS_PUBLISHED.get(family, {}) | config)
    )
    randomize(network).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def translator(folder: Path, family, targets=(), **generation):
    """`family` is t5, flan-t5, mt5, marian, m2m_100, nllb, mbart, mbart50, bart or pegasus."""
    folder.mkdir(exist_ok=True)
    is_t5 = family.endswith("t5")
    tokenizer = translator_tokenizer(folder, family, targets)
    size = max(*tokenizer.get_vocab().values(), *tokenizer.all_special_ids, *tokenizer("a").input_ids) + 1
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id, "vocab_size": size}
    start = tokenizer.pad_token_id if is_t5 or family in ("marian", "pegasus") else tokenizer.eos_token_id
    if is_t5:
        pairs = {f"translation_{a}_to_{b}": {"prefix": f"{a} to {b}: "} for a, b in [("en", "de"), ("fr", "de")]}
        shape = {"d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2, "task_specific_params": pairs}
        if family != "t5":
            shape |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1}
    else:
        sides = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
        shape = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sides.items()}
        shape |= {
            "max_position_embeddings": 128,
            "scale_embedding": family != "bart",
            "forced_eos_token_id": None,
        }
    kind = {"nllb": "m2m_100", "mbart50": "mbart", "flan-t5": "t5"}.get(family, family)
    config = transformers.AutoConfig.for_model(kind, d_model=32, decoder_start_token_id=start, **ids, **shape)
    network = randomize(transformers.AutoModelForSeq2SeqLM.from_config(config), 0.3)
    # Tied embeddings would make it repeat its last token, and large biases would drown its input.
    decoder = network.get_decoder()
    last = getattr(decoder, "final_layer_norm", None) or getattr(decoder, "layer_norm", None)
    last = last or decoder.layers[-1].final_layer_norm
    last.weight.data *= torch.tensor([2.0, -2.0]).repeat(16)
    for name, weight in network.named_parameters():
        weight.data *= 0.1 if name.endswith(".bias") else 2 if "encoder_attn" in name and weight.ndim == 2 else 1
    # So that some outputs end early, and none holds a special token.
    end = network.lm_head.weight.data[tokenizer.eos_token_id]
    if is_t5:
        end *= 2
    else:
        last.bias.data += 8 * end / end.square().sum()
    network.lm_head.weight.data[[i for i in tokenizer.all_special_ids if i != tokenizer.eos_token_id]] *= 0.1
    network.generation_config.update(**{"max_length": 16, **generation})
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def translator_tokenizer(folder, family, targets):
    if family in ("t5", "flan-t5", "mt5", "bart", "pegasus"):
        return roberta_style("pieces")
    pieces = folder / "sentencepiece.bpe.model"
    with pieces.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(SENTENCES),
            model_writer=file,
            vocab_size=200,
            model_type="bpe" if family in ("nllb", "m2m_100") else "unigram",
            hard_vocab_limit=False,
            character_coverage=1.0,
            minloglevel=2,
        )
    processor = sentencepiece.SentencePieceProcessor(model_file=str(pieces))
    own = [processor.id_to_piece(i) for i in range(3, len(processor))]
    vocabulary = folder / "vocab.json"
    if family == "marian":
        tokens = ["</s>", "<unk>", *own, *(f">>{code}<<" for code in targets), "<pad>"]
        vocabulary.write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
        return transformers.MarianTokenizer(
            str(pieces),
            str(pieces),
            str(vocabulary),
            source_lang="en",
            target_lang="roa" if targets else "fr",
        )
    if family == "m2m_100":
        vocabulary.write_text(json.dumps({t: i for i, t in enumerate(["<s>", "<pad>", "</s>", "<unk>", *own])}))
        return transformers.M2M100Tokenizer(str(vocabulary), str(pieces))
    name = {"nllb": "NllbTokenizer", "mbart": "MBartTokenizer", "mbart50": "MBart50Tokenizer"}[family]
    codes = {"additional_special_tokens": ["deu_Latn", "eng_Latn", "fra_Latn"]} if family == "nllb" else {}
    return getattr(transformers, name).from_pretrained(folder, **codes)


def users_onnx(folder: Path, model, head, names=("input_ids", "attention_mask"), shape=None, dtype=torch.int64):
    """An export as users make it by hand. `shape` fixes the batch size and the length."""

    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = HEADS[head].from_pretrained(model, attn_implementation="eager")

        def forward(self, *inputs):
            return self.network(**dict(zip(names, inputs, strict=True)))[0]

    example = torch.ones(shape or (2, 9), dtype=dtype)
    example[0, -1] = 0
    torch.onnx.export(
        Plain().eval(),
        tuple(example.clone() for _ in names),
        str(folder / "users.onnx"),
        input_names=list(names),
        output_names=["logits"],
        dynamic_axes=None if shape else {name: {0: "b", 1: "n"} for name in names},
        opset_version=17,
        dynamo=False,
    )
    return folder / "users.onnx"
