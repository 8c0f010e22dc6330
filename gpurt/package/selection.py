"""Picks a component's variant for a list of providers, and gives the reason for each variant's fate."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpurt.ep.compiled import OrtCompiledModelCompatibility as Compatibility
from gpurt.package.reader import PackageComponent, PackageVariant
from gpurt.providers import registry
from gpurt.providers.selection import ProviderChoice

_SCORES = {
    Compatibility.EP_SUPPORTED_OPTIMAL: 100,
    Compatibility.EP_SUPPORTED_PREFER_RECOMPILATION: 50,
    Compatibility.EP_NOT_APPLICABLE: 0,
}


@dataclass(frozen=True)
class VariantScore:
    name: str
    ep: str | None
    compatibility_string: str
    score: int | None  # None if the variant is skipped
    reason: str

    def __str__(self) -> str:
        outcome = "is skipped" if self.score is None else f"scores {self.score}"
        return f"{self.name!r} {outcome}: {self.reason}"


@dataclass(frozen=True)
class VariantSelection:
    selected: str | None
    variants: tuple[VariantScore, ...]  # in the package's order

    def __str__(self) -> str:
        return "\n".join(f"{'*' if each.name == self.selected else ' '} {each}" for each in self.variants)


def select(component: PackageComponent, choices: Sequence[ProviderChoice]) -> VariantSelection:
    """Scores the variants, and picks the best one of the first provider that has any."""
    names = [choice.name for choice in choices]
    scores = []
    for variant in component.variants.values():
        if variant.ep in names:
            score, reason = _score_variant(variant, choices[names.index(variant.ep)])
        elif variant.ep:
            score, reason = None, f"it is for {variant.ep}, which is not in use"
        else:
            score, reason = None, "it names no provider"
        scores.append(VariantScore(variant.name, variant.ep, variant.compatibility_string, score, reason))
    usable = [each for each in scores if each.score is not None]
    best = min(usable, key=lambda each: (names.index(each.ep or ""), -(each.score or 0)), default=None)
    if best is None:
        return VariantSelection(None, tuple(scores))
    return VariantSelection(best.name, tuple(_with_reason_for_losing(each, best) for each in scores))


def _with_reason_for_losing(variant: VariantScore, best: VariantScore) -> VariantScore:
    if variant is best or variant.score is None:
        return variant
    if variant.ep != best.ep:
        why = f"{best.ep} comes first"
    else:
        why = f"{best.name!r} {'is listed first' if variant.score == best.score else 'scores more'}"
    return replace(variant, reason=f"{variant.reason}; but {why}")


def _score_variant(variant: PackageVariant, choice: ProviderChoice) -> tuple[int | None, str]:
    """Returns a variant's score on a provider, or None if it cannot run there, and the reason."""
    devices = list(choice.devices)
    if variant.device:
        devices = [each for each in devices if each.device.type.name.lower() == variant.device.lower()][:1]
        if not devices:
            return None, f"it is for a {variant.device!r} device, and {choice.name} has none"
    if not variant.compatibility_string:
        return 0, "it runs on any device of its provider"
    factory = registry.factory_of(devices[0])
    try:
        verdict = factory.check_compatibility(devices, variant.compatibility_string)
    except Exception as error:  # a plugin's fault in judging one variant leaves the others usable
        warnings.warn(f"The variant {variant.name!r} is skipped: {error}", stacklevel=2)
        return None, str(error)
    return _SCORES.get(verdict.compatibility), verdict.reason
