"""Gathering every family's candidates for a problem, and putting them in order."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from rawconv.drivers.backend import DeviceInfo
from rawconv.errors import CompileError, ProblemError
from rawconv.kernels import families, sources
from rawconv.kernels.family import Algorithm, Candidate, Config, Family, Program
from rawconv.numerics.order import Order
from rawconv.ops.forms import Form, OnePixel, forms
from rawconv.problems import fields
from rawconv.problems.base import Problem
from rawconv.runtime.device import Device

ALGORITHMS: tuple[str, ...] = get_args(Algorithm)
_WORTH_COMPILING = 0.9  # of the best prebuilt kernel's estimate
_WORTH_SPECIALIZING = 0.8  # of the best estimate with sizes at run time, since each new size then compiles


@dataclass(frozen=True)
class Choice:
    """A candidate, and the family that offers it."""

    family: Family[Any]
    candidate: Candidate
    form: Form = dataclasses.field(repr=False)

    @property
    def config(self) -> dict[str, int | str]:
        """Without the keys that came after a release and change nothing, so that it stays what that one printed."""
        own = {key: value for key, value in self.candidate.config.items() if self.family.later_keys.get(key) != value}
        return {"family": self.family.name, **own, **self.form.keys}

    def holds(self, config: Config) -> bool:
        whole = {**self.family.later_keys, **self.config}
        return all(whole.get(key) == value for key, value in config.items())

    @property
    def algorithm(self) -> str:
        return self.family.algorithm

    @property
    def estimate_us(self) -> float:
        return self.candidate.estimate_us

    @property
    def prebuilt(self) -> bool:
        return all(map(sources.is_prebuilt, self.candidate.sources))

    @property
    def has_sizes(self) -> bool:
        """Whether the problem's sizes are compiled in."""
        return bool(self.candidate.config.get("specialize"))

    def order(self, info: DeviceInfo) -> Order | None:
        inner = self.family.order(self.form.problem, info, self.candidate.config)
        return inner and self.form.order(inner)

    def build(self, device: Device) -> Program:
        return self.form.build(self.family, device, self.candidate.config)


def _forms(problem: Problem) -> list[Form]:
    if not isinstance(problem, Problem):
        raise ProblemError(f"expected a ConvProblem, ShiftProblem or GemmProblem, got {fields.quote(problem)}")
    return list(forms(problem))


def _families(algorithm: str | None, name: str | None) -> list[Family[Any]]:
    chosen = list(families.FAMILIES)
    if name is not None:
        name = fields.choice("a configuration's family", name, [family.name for family in chosen])
        chosen = [family for family in chosen if family.name == name]
    if algorithm is not None:
        algorithm = fields.choice("algorithm", algorithm, ALGORITHMS)
        chosen = [family for family in chosen if family.algorithm == algorithm]
    return chosen


def _takes(family: Family[Any], form: Form, problem: Problem) -> bool:
    """A family that takes the problem as it is does not see it restated, but for a mere change of layout."""
    is_same = form.problem is problem or isinstance(form, OnePixel)
    return family.takes(form.problem) and (is_same or not family.takes(problem))


def _refusal(family: Family[Any], problem: Problem, info: DeviceInfo) -> str | None:
    if problem.may_leave_int32 and not family.has_wide_sums:
        return f"it sums in int32, which {problem.depth:,} int8 products may overflow"
    return family.refusal(problem, info)


def _candidates(family: Family[Any], problem: Problem, info: DeviceInfo) -> list[Candidate]:
    """With any prebuilt one that only `quick` thinks of, since the default may choose that."""
    found = list(family.candidates(problem, info))
    if type(family).quick is Family.quick:
        return found
    configs = [candidate.config for candidate in found]
    further = (candidate for candidate in family.quick(problem, info) if candidate.config not in configs)
    return found + [candidate for candidate in further if all(map(sources.is_prebuilt, candidate.sources))]


def offered(
    problem: Problem, info: DeviceInfo, algorithm: str | None = None, family: str | None = None
) -> list[Choice]:
    """Every candidate, compiled or not, by estimate. Raises, with each family's reason, if there is none."""
    found: list[Choice] = []
    reasons = []
    restated = _forms(problem)
    for each in _families(algorithm, family):
        for form in restated:
            if not _takes(each, form, problem):
                continue
            if (reason := _refusal(each, form.problem, info)) is not None:
                reasons.append(f"\n  {each.name}: {reason}")
            else:
                found += [
                    Choice(each, form.candidate(own, info), form) for own in _candidates(each, form.problem, info)
                ]
    if not found:
        limits = "".join(f" of {kind} {name}" for kind, name in (("family", family), ("algorithm", algorithm)) if name)
        raise ProblemError(f"no kernel{limits} runs {problem.label} in {problem.math} on {info.name}{''.join(reasons)}")
    return sorted(found, key=lambda choice: choice.estimate_us)


def quick(
    problem: Problem, info: DeviceInfo, like: Choice | None = None, among: Sequence[Family[Any]] | None = None
) -> list[Choice]:
    """Each family's best prebuilt candidates or, with `like`, those that run its kernel. By estimate."""
    found = []
    for form in _forms(problem):
        if like is not None and type(form) is not type(like.form):
            continue
        for family in [like.family] if like else among or families.FAMILIES:
            if _takes(family, form, problem) and (family.has_wide_sums or not form.problem.may_leave_int32):
                own = family.quick(form.problem, info, like.candidate.config if like else None)
                found += [Choice(family, form.candidate(candidate, info), form) for candidate in own]
    if like is None:
        found = [choice for choice in found if choice.prebuilt]
    else:
        found = [choice for choice in found if not choice.has_sizes]
    return sorted(found, key=lambda choice: choice.estimate_us)


def runnable(found: Sequence[Choice], info: DeviceInfo) -> list[Choice]:
    """Those that ship or can be compiled here."""
    prebuilt = [choice for choice in found if choice.prebuilt]
    if len(prebuilt) == len(found) or sources.can_compile(info):
        return list(found)
    if not prebuilt:
        label, needs = found[0].form.problem.label, sources.compiling_needs(info)
        raise CompileError(f"no prebuilt kernel runs {label} as asked. Compiling one needs {needs}")
    return prebuilt


def obtainable(choice: Choice, info: DeviceInfo) -> bool:
    """The disk cache is asked first, since loading the compiler takes longer than the rest of a first call."""
    ready = all(sources.is_prebuilt(source) or sources.is_cached(source, info) for source in choice.candidate.sources)
    return ready or sources.can_compile(info)


def worthiest(found: Sequence[Choice]) -> Choice:
    """The best by estimate, once what needs a compiler has paid for it."""
    best = next((choice for choice in found if choice.prebuilt), None)
    general = next((choice for choice in found if not choice.has_sizes), found[0])
    if best is None or general.estimate_us <= _WORTH_COMPILING * best.estimate_us:
        best = general
    return found[0] if found[0].estimate_us <= _WORTH_SPECIALIZING * best.estimate_us else best


def preferred(found: Sequence[Choice], info: DeviceInfo) -> list[Choice]:
    """The one to run with no tuning, then the prebuilt ones to fall back on."""
    prebuilt = [choice for choice in found if choice.prebuilt]
    best = worthiest(found)
    if best.prebuilt or (prebuilt and info.emulated):
        return prebuilt
    return [best, *prebuilt] if obtainable(best, info) else runnable(found, info)


def configured(problem: Problem, info: DeviceInfo, algorithm: str | None, config: Config) -> Choice | None:
    """The choice that a whole configuration names, whatever the cost models would offer; None for a partial one."""
    for family in _families(algorithm, str(config["family"])):
        for form in _forms(problem):
            in_form = all(config.get(key) == value for key, value in form.keys.items())
            if not in_form or not _takes(family, form, problem) or _refusal(family, form.problem, info) is not None:
                continue
            own = {key: value for key, value in config.items() if key != "family" and key not in form.keys}
            if candidate := family.configured(form.problem, info, {**family.later_keys, **own}):
                return Choice(family, form.candidate(candidate, info), form)
    return None


def narrowed(problem: Problem, info: DeviceInfo, algorithm: str | None, config: Config | None) -> list[Choice]:
    """Those whose configuration holds every entry of `config`; only the one, if it is whole."""
    if config is not None and not isinstance(config, Mapping):
        raise ProblemError(f"config must be a dict such as a plan's .config, got {fields.quote(config)}")
    if not config:
        return offered(problem, info, algorithm)
    family: Any = config.get("family")
    if isinstance(family, str) and (whole := configured(problem, info, algorithm, config)):
        return [whole]
    found = offered(problem, info, algorithm, family)
    partial = [choice for choice in found if choice.holds(config)]
    if not partial:
        raise ProblemError(
            f"{dict(config)} is not among the {len(found)} configurations for {problem.label}, the best of which is "
            f"{found[0].config}"
        )
    return partial
