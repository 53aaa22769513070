"""All that a trace took from the program's state, so that one quick test tells whether it still holds."""

import copy
import itertools
import operator
from typing import Any

MISSING: Any = object()


class Reads:
    def __init__(self) -> None:
        self._seen: set[tuple[int, str | None]] = set()
        # Parallel lists, which `map` runs through with no Python code.
        self._items: tuple[list[Any], ...] = ([], [], [])
        self._attributes: tuple[list[Any], ...] = ([], [], [])
        self._made_anew: tuple[list[Any], ...] = ([], [], [])
        self._contents: tuple[list[Any], ...] = ([], [])

    def item(self, table: dict[str, Any], key: str) -> Any:
        value = table.get(key, MISSING)
        self._note(self._items, key, table, key, value)
        return value

    def member(self, module: Any, name: str, tables: tuple[str, ...]) -> Any:
        """From the first of a module's dicts that has it. A program may replace a whole dict too."""
        found = (self.item(self.item(vars(module), table), name) for table in tables)
        return next((value for value in found if value is not MISSING), MISSING)

    def attribute(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name, MISSING)
        # A built-in type's name, a bound method or a number from C is a new object at each read, but an equal one.
        is_kept = getattr(owner, name, MISSING) is value
        self._note(self._attributes if is_kept else self._made_anew, name, owner, name, value)
        return value

    def contents(self, container: Any) -> Any:
        self._note(self._contents, None, container, copy.copy(container))
        return container

    def _note(self, columns: tuple[list[Any], ...], name: str | None, *row: Any) -> None:
        if (id(row[0]), name) not in self._seen:
            self._seen.add((id(row[0]), name))
            for column, value in zip(columns, row, strict=True):
                column.append(value)

    def still_hold(self) -> bool:
        for read, (owners, names, values) in ((dict.get, self._items), (getattr, self._attributes)):
            if not all(map(operator.is_, map(read, owners, names, itertools.repeat(MISSING)), values)):
                return False
        owners, names, values = self._made_anew
        remade = list(map(getattr, owners, names, itertools.repeat(MISSING)))
        try:
            return self._contents[0] == self._contents[1] and remade == values
        except (RuntimeError, ValueError):  # a new array in a list has no truth value
            return False
