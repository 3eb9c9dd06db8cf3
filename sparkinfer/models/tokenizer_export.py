"""Saves a transformers tokenizer in the form that workers load, and describes it for the spec."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparkinfer.errors import ModelError
from sparkinfer.models.spec import Languages, Template, TokenizerSpec
from sparkinfer.models.tokenizer import SOURCE_PIECES_FILE, TARGET_PIECES_FILE, TOKENIZER_FILE, load_tokenizer

_PROBES = ["Well , isn't it ? It 's done .", "  Déjà vu:\tStraße №5,\n北京 и Москва 😀", "One more, plain."]


def export_tokenizer(tokenizer: Any, target: Path) -> TokenizerSpec:
    single = _template(tokenizer, "a")
    if single is None:
        raise ModelError(f"Cannot tell where {type(tokenizer).__name__} puts its special tokens.")
    spec = TokenizerSpec(
        single=single,
        pair=_template(tokenizer, "a", "b"),
        unknown_id=tokenizer.unk_token_id,
        mask_token=tokenizer.special_tokens_map.get("mask_token"),
        special_ids=sorted(set(tokenizer.all_special_ids)),
        control_tokens=_control_tokens(tokenizer),
        truncates_left=tokenizer.truncation_side == "left",
    )
    tokenizer.save_pretrained(target)
    if tokenizer.split_special_tokens:  # A setting of the class, which the light tokenizers lack.
        return spec
    if tokenizer.is_fast:
        tokenizer.backend_tokenizer.save(str(target / TOKENIZER_FILE), pretty=False)
        light = replace(spec, kind="tokenizers")
    elif type(tokenizer).__name__ in ("MarianTokenizer", "M2M100Tokenizer"):
        _export_pieces(tokenizer, target)
        light = replace(spec, kind="sentencepiece")
    else:
        return spec
    # A subclass may add steps of its own in Python, so the light tokenizer has to prove itself.
    ids = [tokenizer.encode(text, add_special_tokens=False) for text in _PROBES]
    texts = [tokenizer.decode(row, skip_special_tokens=True) for row in ids]
    for cleans in (bool(tokenizer.clean_up_tokenization_spaces), False):
        candidate = replace(light, cleans_spaces=cleans)
        ours = load_tokenizer(target, candidate, trust_remote_code=False)
        if ours.encode(_PROBES).tolist() == ids and ours.decode(ids) == texts:
            return candidate
    return spec


def _control_tokens(tokenizer: Any) -> dict[str, int]:
    """The special tokens, the language codes, and the added tokens that the chat template writes, such as <think>."""
    template = str(getattr(tokenizer, "chat_template", None) or "")
    spellings = set(tokenizer.all_special_tokens)
    for token in tokenizer.added_tokens_decoder.values():
        if token.special or (token.content in template and re.fullmatch(r"[<\[].+[>\]]", token.content)):
            spellings.add(token.content)
    spellings.update(token for token in tokenizer.get_vocab() if re.fullmatch(">>.+<<", token))  # Marian's
    spellings.update(getattr(tokenizer, "lang_token_to_id", ()))  # M2M100's
    return {token: tokenizer.convert_tokens_to_ids(token) for token in sorted(spellings)}


def describe_languages(tokenizer: Any) -> Languages:
    name = type(tokenizer).__name__.removesuffix("Fast")
    vocabulary = tokenizer.get_vocab()
    if name == "MarianTokenizer":
        targets = {token[2:-2]: i for token, i in vocabulary.items() if re.fullmatch(">>.+<<", token)}
        return Languages(targets, source=tokenizer.source_lang, target=tokenizer.target_lang)
    if name == "M2M100Tokenizer":
        ids = dict(tokenizer.lang_code_to_id)
    elif name in ("NllbTokenizer", "MBartTokenizer", "MBart50Tokenizer"):
        code = re.compile("[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2}")
        ids = {token: i for token, i in vocabulary.items() if code.fullmatch(token)}
    else:
        return Languages()
    specials = {}
    for language in ids:
        tokenizer.src_lang = language
        if template := _template(tokenizer, "a"):
            specials[language] = template.specials
    return Languages(ids, specials, target_starts_decoder=name == "MBartTokenizer")


def _template(tokenizer: Any, *texts: str) -> Template | None:
    """Finds the special tokens by looking for the texts' own tokens in a whole encoding."""
    whole = tokenizer(*texts)
    ids, types = whole["input_ids"], whole.get("token_type_ids")
    spans, at = [], 0
    for text in texts:
        own = tokenizer.encode(text, add_special_tokens=False)
        start = next((i for i in range(at, len(ids)) if ids[i : i + len(own)] == own), None)
        if start is None or not own:
            return None
        spans += [slice(at, start), slice(start, start + len(own))]
        at = start + len(own)
    gaps = [*spans[::2], slice(at, None)]
    specials = [ids[gap] for gap in gaps]
    if types is None:
        return Template(specials)
    return Template(specials, [types[gap] for gap in gaps], [types[span.start] for span in spans[1::2]])


def _export_pieces(tokenizer: Any, target: Path) -> None:
    marian = hasattr(tokenizer, "spm_source")
    separate = marian and tokenizer.separate_vocabs
    source = tokenizer.spm_source if marian else tokenizer.sp_model
    (target / SOURCE_PIECES_FILE).write_bytes(source.serialized_model_proto())
    (target / TARGET_PIECES_FILE).write_bytes((tokenizer.spm_target if separate else source).serialized_model_proto())
    vocabulary = tokenizer.get_vocab()
    literals = sorted(tokenizer.all_special_tokens, key=len, reverse=True)
    saved = {
        "source": vocabulary | {token: tokenizer.convert_tokens_to_ids(token) for token in literals},
        "target": tokenizer.target_encoder if separate else vocabulary,
        "literals": literals,
    }
    (target / TOKENIZER_FILE).write_text(json.dumps(saved), encoding="utf-8")
