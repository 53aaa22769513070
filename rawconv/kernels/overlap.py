"""Twins of sm_80 kernels that may start before the stream's earlier work ends: ptx/src/common/overlap.h."""

from dataclasses import replace
from functools import lru_cache

from rawconv.errors import LoadError
from rawconv.kernels.family import Source

OLDEST_SM = 90
_PLAIN_TARGET, _TARGET = "sm_80", f"sm_{OLDEST_SM}"
_SUFFIX = "_overlap"
_DEFINE = ("OVERLAP", 1)
_MARK = "{.reg .pred await_earlier_work;}"
_INSTRUCTIONS = "griddepcontrol.launch_dependents; griddepcontrol.wait;"


@lru_cache(maxsize=1024)
def twin(source: Source, sm: int) -> Source:
    """Of a kernel that calls `await_earlier_work`; the kernel itself for a GPU whose launches cannot overlap."""
    if sm < OLDEST_SM:
        return source
    return replace(source, name=source.name + _SUFFIX, target=_TARGET, defines=(*source.defines, _DEFINE))


def is_twin(source: Source) -> bool:
    return source.target == _TARGET


def shipped_as(source: Source) -> tuple[str, str]:
    """The target and name of the object that would serve."""
    return (_PLAIN_TARGET, source.name.removesuffix(_SUFFIX)) if is_twin(source) else (source.target, source.name)


def twin_ptx(plain: str, name: str) -> str:
    if _MARK not in plain:
        raise LoadError(f"{name} does not wait for earlier work, so it cannot overlap with it")
    return plain.replace(f".target {_PLAIN_TARGET}", f".target {_TARGET}").replace(_MARK, _INSTRUCTIONS)
