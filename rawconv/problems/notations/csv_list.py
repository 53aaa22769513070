"""CSV, as spreadsheets save it: a header of field names, then one problem a row."""

import csv
import io
import re
from collections.abc import Iterator

from rawconv.errors import ProblemError
from rawconv.problems import fields
from rawconv.problems.notations import rows
from rawconv.problems.notations.entries import Draft

_DELIMITERS = ",;\t|"
_LATEST_HEADER = 20  # lines that are not blank
_FEWEST_COLUMNS = 3
_POSSIBLE_HEADER = re.compile(r"^(?!.*stats: ).*\w.*$", re.MULTILINE)  # MIOpenDriver prints its timings as `stats:`
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|mean):?", re.IGNORECASE)


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for record in reader:
        yield reader.line_num, [cell.strip() for cell in record]


def find_header(text: str) -> tuple[int, str] | None:
    """The header's offset in the text, and the delimiter."""
    for _, line in zip(range(_LATEST_HEADER), _POSSIBLE_HEADER.finditer(text), strict=False):
        for delimiter in _DELIMITERS:
            names = {rows.column(title.strip().strip('"')) for title in line[0].split(delimiter)[:100]}
            if len(names - {None, *rows.REMARKS}) >= _FEWEST_COLUMNS:
                return line.start(), delimiter
    return None


def _refuse_ambiguity(where: str, title: str, cell: str) -> None:
    if rows.column(title) == "size" and re.fullmatch(r"[0-9]{1,2}[,\s][0-9]{3}", cell):
        raise ProblemError(f"{where}: size {fields.quote(cell)} could be one number or two. Write it as 1920 or 1x920.")


def read(text: str, source: str, offset: int, delimiter: str, notes: list[str]) -> list[Draft]:
    above = text.count("\n", 0, offset)
    try:
        (_, header), *records = _records(text[offset:], delimiter)
    except csv.Error as error:
        raise ProblemError(f"{source}: not valid CSV: {error}") from None
    names = [rows.column(title) for title in header]
    if "filter_w" in names and "s" in map(str.lower, header) and "r" not in map(str.lower, header):
        raise ProblemError(f"{source}, line {above + 1}: column s could be the stride or the filter's width; name it")
    drafts = []
    for line, cells in records:
        where = f"{source}, line {above + line}"
        if not any(cells) or cells == header or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        if _SUMMARY.fullmatch(label := next(filter(None, cells))):
            notes.append(f"skipped {where}: {fields.quote(label)} marks a summary; rename the row if it is a problem")
            continue
        named_width = max(index for index, title in enumerate(header, 1) if title)
        if any(cells[named_width:]) or len(cells) < named_width:
            raise ProblemError(
                f"{where}: the row has {len(cells)} cells and the header {named_width}. "
                "Give every row a cell for each column, and write lists as 3x3."
            )
        items = list(zip(header, cells, strict=False))
        for index, (title, cell) in enumerate(items):
            _refuse_ambiguity(where, title, cell)
            if index and cell and not title:
                raise ProblemError(f"{where}: column {index + 1} holds {fields.quote(cell)}, but has no title")
        drafts.append(rows.draft(where, items))
    return drafts
