"""How each family of translation models is told which languages to translate between."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import langcodes
from langcodes.data_dicts import LANGUAGE_ALPHA3

from sparkinfer.errors import OptionError
from sparkinfer.models.spec import ModelSpec, Template
from sparkinfer.tasks.declared import declared_tasks

# Standard forms that ISO lists apart from the two-letter code by which people ask for them.
_USUAL_NAMES = {"nb": "no", "pbt": "ps", "ydd": "yi", "plt": "mg", "kmr": "ku", "gaz": "om", "quy": "qu"}
# OPUS has its own code for Brazilian Portuguese.
_OPUS_CODES = {"pob": "pt-BR"}
# Marian models name a group of sources with codes like these, or in capitals.
_GROUPS = frozenset(
    "aav afa alv art bat ber bnt cau ccs cel cpf cpp cus dra euq fiu gem gmq gmw grk iir inc ine ira itc map "  # noqa: SIM905
    "mkh mul nic phi poz pqe pqw roa sal sem sit sla taw trk tut urj zle zls zlw".split()
)
_PASS_PREFIX = (
    "Pass prefix= with the instruction that it was trained on, such as 'translate English to Spanish: ', "
    "or prefix='' if it needs none."
)


@dataclass(frozen=True)
class Route:
    """What goes around a sentence of one source language."""

    template: Template
    prefix: str = ""


@dataclass(frozen=True)
class Directions:
    """The ways into one target language."""

    routes: dict[str, Route]
    """By the model's code for the source."""
    generation: dict[str, Any] = field(default_factory=dict)
    any_source: Route | None = None
    """The route of a model that does not list its sources."""

    def route(self, language: str) -> Route | None:
        code = find_code(language, self.routes)
        if code is None:
            return self.any_source if iso_code(language) else None
        return self.routes[code]


def directions(spec: ModelSpec, target: str | None, prefix: str | None) -> Directions:
    """Refuses a target that the model lacks. A model with language tokens takes them beside a prefix."""
    languages, single = spec.languages, spec.tokenizer.single
    pairs = _task_pairs(spec)
    if languages.source_specials and (target or prefix is None):
        code = _require_target(target, languages.token_ids)
        setting = "decoder_start_token_id" if languages.target_starts_decoder else "forced_bos_token_id"
        routes = {source: Route(Template(ids), prefix or "") for source, ids in languages.source_specials.items()}
        return Directions(routes, {"forced_bos_token_id": None, setting: languages.token_ids[code]})
    if spec.config["model_type"] == "marian" and not pairs:
        return _marian(spec, target, prefix)
    if prefix is not None:
        meant = [name for name, task in declared_tasks(spec.config).items() if prefix and task.get("prefix") == prefix]
        if target and meant and not find_code(target, [name.rpartition("_to_")[2] for name in meant]):
            raise OptionError(f"The prefix {prefix!r} asks this model for {meant[0]}, not for {target!r}.")
        return Directions({}, any_source=Route(single, prefix))
    if pairs:
        return _declared_pairs(pairs, single, target)
    if declared := spec.config.get("langs"):
        _require_target(target, declared[1:])
        return Directions({declared[0]: Route(single)})
    if (spec.config.get("prefix") or "").strip() and target is None:
        return Directions({}, any_source=Route(single, spec.config["prefix"]))
    raise OptionError(f"This model does not say which languages it translates. {_PASS_PREFIX}")


def _declared_pairs(pairs: dict[tuple[str, str], dict[str, Any]], single: Template, target: str | None) -> Directions:
    code = _require_target(target, {to for _, to in pairs}, ", ".join(f"{a}-{b}" for a, b in pairs))
    found = {source: dict(settings) for (source, to), settings in pairs.items() if to == code}
    if any(settings.get("prefix", "") is None for settings in found.values()):
        raise OptionError(f"This model's configuration has no prefix for translating into {code!r}. {_PASS_PREFIX}")
    routes = {source: Route(single, settings.pop("prefix", "")) for source, settings in found.items()}
    return Directions(routes, next(iter(found.values())))


def _marian(spec: ModelSpec, target: str | None, prefix: str | None) -> Directions:
    languages, template = spec.languages, spec.tokenizer.single
    if languages.token_ids and (token := re.match(r">>(.+?)<<\s*", prefix or "")):
        if target and find_code(target, languages.token_ids) != token[1]:
            raise OptionError(f"The prefix {prefix!r} asks this model for {token[1]!r}, not for {target!r}.")
        target, prefix = token[1], token.string[token.end() :]
    if languages.token_ids and (target or prefix is None):
        template = template.with_prefix([languages.token_ids[_require_target(target, languages.token_ids)]])
    elif prefix is not None and (prefix or not target):  # A model that was fine-tuned on another pair.
        return Directions({}, any_source=Route(template, prefix))
    elif targets := _members(languages.target):
        _require_target(target, targets)
    route, sources = Route(template, prefix or ""), _members(languages.source)
    return Directions(dict.fromkeys(sources, route), any_source=None if sources else route)


def _members(declared: str | None) -> list[str]:
    """The languages in a Marian name such as "fr" or "da+no+sv". Empty for a group."""
    codes = (declared or "").split("+")
    return codes if all(iso_code(c) and not c.isupper() and c not in _GROUPS for c in codes) else []


def _task_pairs(spec: ModelSpec) -> dict[tuple[str, str], dict[str, Any]]:
    tasks = declared_tasks(spec.config)
    return {(m[1], m[2]): tasks[name] for name in tasks if (m := re.fullmatch("translation_(.+)_to_(.+)", name))}


def _require_target(target: str | None, codes: Collection[str], pairs: str | None = None) -> str:
    code = find_code(target, codes) if target else next(iter(codes)) if len(codes) == 1 else None
    if code is None:
        problem = f"This model does not translate into {target!r}." if target else "Pass target_lang."
        listing = f"pairs are {pairs}" if pairs else f"targets are {', '.join(sorted(codes))}"
        raise OptionError(f"{problem} The model's {listing}.")
    return code


class _Code(NamedTuple):
    language: str
    """The two-letter code by which people ask for it, where it has one."""
    spelled: str
    """Its three-letter code as written, which tells Twi from Akan."""
    script: str | None
    region: str | None
    likely_script: str | None


def find_code(language: str, codes: Collection[str]) -> str | None:
    """The model's own code for `language`, which may be that code or an ISO one such as "zh-TW" or "fra"."""
    if language in codes:
        return language
    wanted = _parse(language)
    if wanted is None:
        return None
    is_specific = bool(wanted.script or wanted.region)
    ranked = []
    for name in codes:
        code = _parse(name)
        if code is None or code.language != wanted.language:
            continue
        other_script = code.likely_script != wanted.likely_script
        if other_script and code.script and wanted.script:
            continue
        # A code that spells out what was asked for is best, and one that spells out something else is worst.
        region = 0 if code.region == wanted.region else 1 if code.region is None else 2
        leaves_script_open = is_specific and code.script is None and code.region is None
        ranked.append((other_script, region == 2, leaves_script_open, region, code.spelled != wanted.spelled, name))
    return min(ranked, key=lambda rank: (*rank[:-1], len(rank[-1]), rank[-1]))[-1] if ranked else None


def iso_code(language: str) -> str | None:
    parsed = _parse(language)
    return parsed.language if parsed else None


@lru_cache(maxsize=2048)
def _parse(code: str) -> _Code | None:
    code = _OPUS_CODES.get(code, code.strip())
    if not re.fullmatch(r"[A-Za-z]{2,3}([-_][A-Za-z0-9]{2,4}){0,2}", code):
        return None
    try:
        parsed = langcodes.Language.get(code).prefer_macrolanguage()
    except ValueError:
        return None
    if parsed.language is None:
        return None
    written = re.split("[-_]", code.lower())[0]
    spelled = LANGUAGE_ALPHA3.get(written, written)
    language = _USUAL_NAMES.get(parsed.language, parsed.language)
    return _Code(language, spelled, parsed.script, parsed.territory, parsed.maximize().script)
