"""JSON: a list of objects, one object, or one object a line. What `rawconv conv --json` prints is read too."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rawconv.errors import ProblemError
from rawconv.problems import fields
from rawconv.problems.notations import rows
from rawconv.problems.notations.entries import Draft

VERSION = 1

_SPACE = re.compile(r"\s*")


def recognises(text: str) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*["}]|\s*\[\s*\]\s*$', text) is not None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ProblemError(f"{fields.quote(key)} is given twice in one object")
        found[key] = value
    return found


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, or each item of a top-level list, with its line."""
    decoder = json.JSONDecoder(object_pairs_hook=_unique)
    in_list = text.lstrip().startswith("[")
    if in_list:
        json.loads(text)  # so that only commas and the closing bracket lie between the items
    between = re.compile(r"[\s,\]]*") if in_list else _SPACE
    position, line, counted = text.index("[") + 1 if in_list else 0, 1, 0
    while (gap := between.match(text, position)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        value, position = decoder.raw_decode(text, start)
        yield line, value


def _without_version(value: Any, where: str) -> Any:
    if not isinstance(value, dict) or "version" not in value:
        return value
    if fields.quote(value["version"]).strip("'") not in (str(VERSION), str(float(VERSION))):
        stated = fields.quote(value["version"])
        raise ProblemError(f"{where}: the file states version {stated}, and this release reads version {VERSION}")
    return {key: item for key, item in value.items() if key != "version"}


def read(text: str, source: str) -> list[Draft]:
    try:
        values = list(_values(text))
    except json.JSONDecodeError as error:
        raise ProblemError(f"{source}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise ProblemError(f"{source}: not usable JSON: {error}") from None
    drafts = []
    for line, stated in values:
        value = _without_version(stated, f"{source}, line {line}")
        if stated and value == {}:
            continue
        wrapped = value.get("problems") if isinstance(value, dict) and len(value) == 1 else None
        for number, item in enumerate(wrapped if isinstance(wrapped, list) else [value], 1):
            where = f"{source}, line {line}" if wrapped is None else f"{source}, problem {number}"
            if not isinstance(item, dict):
                raise ProblemError(f"{where}: expected an object of fields, got {fields.quote(item)}")
            if isinstance(item.get("problem"), dict):
                item = item["problem"] | {key: item.get(key) for key in ("name", "op")}
            drafts.append(rows.draft(where, item.items()))
    return drafts
