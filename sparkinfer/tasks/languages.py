"""How each family of translation models is told which languages to translate between."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import langcodes

from sparkinfer.errors import OptionError
from sparkinfer.models.card import Card, Template

# Standard forms that ISO lists apart from the two-letter code by which people ask for them.
_USUAL_NAMES = {"nb": "no", "pbt": "ps", "ydd": "yi", "plt": "mg", "kmr": "ku", "gaz": "om", "quy": "qu"}
# Marian models name a group of sources with codes like these, or in capitals.
_GROUPS = frozenset(
    "aav afa alv art bat ber bnt cau ccs cel cpf cpp cus dra euq fiu gem gmq gmw grk iir inc ine ira itc map "  # noqa: SIM905
    "mkh mul nic phi poz pqe pqw roa sal sem sit sla taw trk tut urj zle zls zlw".split()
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


def directions(card: Card, target: str | None, prefix: str | None) -> Directions:
    """Refuses a target that the model lacks."""
    languages, single = card.languages, card.tokenizer.single
    if prefix is not None:
        return Directions({}, any_source=Route(single, prefix))
    if languages.source_specials:
        code = _require_target(target, languages.token_ids)
        setting = "decoder_start_token_id" if languages.target_starts_decoder else "forced_bos_token_id"
        routes = {source: Route(Template(ids)) for source, ids in languages.source_specials.items()}
        return Directions(routes, {"forced_bos_token_id": None, setting: languages.token_ids[code]})
    if pairs := _task_pairs(card):
        code = _require_target(target, {to for _, to in pairs}, ", ".join(f"{a}-{b}" for a, b in pairs))
        found = {source: dict(settings) for (source, to), settings in pairs.items() if to == code}
        routes = {source: Route(single, settings.pop("prefix", "")) for source, settings in found.items()}
        return Directions(routes, next(iter(found.values())))
    if card.config["model_type"] == "marian":
        return _marian(card, target)
    if declared := card.config.get("langs"):
        _require_target(target, declared[1:])
        return Directions({declared[0]: Route(single)})
    raise OptionError(
        "This model does not say which languages it translates. Pass prefix= with the instruction that it was "
        "trained on, such as 'translate English to Spanish: ', or prefix='' if it needs none."
    )


def _marian(card: Card, target: str | None) -> Directions:
    languages, template = card.languages, card.tokenizer.single
    if languages.token_ids:
        template = template.with_prefix([languages.token_ids[_require_target(target, languages.token_ids)]])
    elif targets := _members(languages.target):
        _require_target(target, targets)
    route, sources = Route(template), _members(languages.source)
    return Directions(dict.fromkeys(sources, route), any_source=None if sources else route)


def _members(declared: str | None) -> list[str]:
    """The languages in a Marian name such as "fr" or "da+no+sv". Empty for a group."""
    codes = (declared or "").split("+")
    return codes if all(iso_code(c) and not c.isupper() and c not in _GROUPS for c in codes) else []


def _task_pairs(card: Card) -> dict[tuple[str, str], dict[str, Any]]:
    tasks = card.config.get("task_specific_params") or {}
    return {(m[1], m[2]): tasks[name] for name in tasks if (m := re.fullmatch("translation_(.+)_to_(.+)", name))}


def _require_target(target: str | None, codes: Collection[str], pairs: str | None = None) -> str:
    code = find_code(target, codes) if target else next(iter(codes)) if len(codes) == 1 else None
    if code is None:
        problem = f"This model does not translate into {target!r}." if target else "Pass target_lang."
        listing = f"pairs are {pairs}" if pairs else f"targets are {', '.join(sorted(codes))}"
        raise OptionError(f"{problem} The model's {listing}.")
    return code


def find_code(language: str, codes: Collection[str]) -> str | None:
    """The model's own code for `language`, which may be that code or an ISO one such as "zh-TW" or "fra"."""
    if language in codes:
        return language
    wanted = _parse(language)
    if wanted is None:
        return None
    same = [code for code in codes if iso_code(code) == wanted[0]]
    # The model's code matches in script too, unless it names none or the user did not ask for one.
    scripted = re.compile("[-_][A-Za-z]{4}$")
    exact = [code for code in same if _parse(code) == wanted]
    loose = [code for code in same if not (scripted.search(code) and scripted.search(language))]
    return min(exact or loose, key=len, default=None)


def iso_code(language: str) -> str | None:
    parsed = _parse(language)
    return parsed[0] if parsed else None


@lru_cache(maxsize=2048)
def _parse(code: str) -> tuple[str, str | None] | None:
    """The language and the script that a code means."""
    if not re.fullmatch(r"[A-Za-z]{2,3}([-_][A-Za-z0-9]{2,4}){0,2}", code.strip()):
        return None
    try:
        parsed = langcodes.Language.get(code.strip()).prefer_macrolanguage()
    except ValueError:
        return None
    if parsed.language is None:
        return None
    return _USUAL_NAMES.get(parsed.language, parsed.language), parsed.maximize().script
