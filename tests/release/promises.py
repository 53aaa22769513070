"""Whether today's surface keeps each line of a release's. A line may gain options, and lose none."""

import ast
import re
from pathlib import Path

RELEASED = Path(__file__).with_name("released")


def broken(name, current):
    """The released lines of one list that no current line keeps."""
    keeps = {"signatures": _keeps_signature, "flags": _keeps_flag, "json_keys": str.__eq__}[name]
    released = (RELEASED / f"{name}.txt").read_text(encoding="utf-8").splitlines()
    return [old for old in released if old not in current and not any(keeps(new, old) for new in current)]


def _keeps_signature(new, old):
    calls = [re.fullmatch(r"([\w.]+)\((.*)\)", line) for line in (new, old)]
    if not all(calls) or calls[0][1] != calls[1][1]:
        return False
    now, then = (ast.parse(f"def f({call[2]}): pass").body[0].args for call in calls)
    if (then.vararg and not now.vararg) or (then.kwarg and not now.kwarg):
        return False
    by_position = _positional(then)
    if _positional(now)[: len(by_position)] != by_position or (then.vararg and _positional(now) != by_position):
        return False
    if len(now.posonlyargs) > len(then.posonlyargs):
        return False
    defaults, old_defaults = _defaults(now), _defaults(then)
    kept = all(name in defaults and default in (None, defaults[name]) for name, default in old_defaults.items())
    return kept and all(default is not None or name in old_defaults for name, default in defaults.items())


def _positional(args):
    return [arg.arg for arg in (*args.posonlyargs, *args.args)]


def _defaults(args):
    """Each parameter's default as text, or None if it has none."""
    names = _positional(args)
    padded = [None] * (len(names) - len(args.defaults)) + args.defaults
    pairs = zip([*names, *(arg.arg for arg in args.kwonlyargs)], [*padded, *args.kw_defaults], strict=True)
    return {name: default and ast.unparse(default) for name, default in pairs}


def _keeps_flag(new, old):
    (command, names, value), (old_command, old_names, old_value) = _flag(new), _flag(old)
    if command != old_command or not names >= old_names or bool(names) != bool(old_names):
        return False
    if not old_names:  # an argument, which may become optional
        return value == old_value.replace(">", "?>")
    if bool(value) != bool(old_value) or (old_value.endswith("...") and not value.endswith("...")):
        return False
    choices, old_choices = (set(text.removesuffix("...").split("|")) for text in (value, old_value))
    return choices == {"VALUE"} or choices >= old_choices


def _flag(line):
    command, *words = line.split()
    names = {word for word in words if word.startswith("-")}
    return command, names, "".join(word for word in words if word not in names)
