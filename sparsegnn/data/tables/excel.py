"""A sheet of an Excel workbook as CSV, so that titles, headers and numbers are read as in any text table."""

import re
import zipfile
from pathlib import Path

import pandas as pd

from sparsegnn.data.errors import DataError, listed
from sparsegnn.data.limits import check_expansion
from sparsegnn.data.tables.names import plain

FREE_CELLS = 10_000_000  # pandas pads a sheet to a rectangle, however few of its cells are filled
SHEETS = {"edges": ("edges", "edge", "links"), "nodes": ("nodes", "node", "vertices")}


def sheet_as_csv(path: Path, role: str, notes: list[str]) -> bytes:
    """The sheet that is named for its `role`, "edges" or "nodes", or else the first that holds a table."""
    _check_size(path)
    try:
        with pd.ExcelFile(path, engine="openpyxl") as book:
            sheets = [str(name) for name in book.sheet_names]
            named = [name for name in sheets if plain(name) in SHEETS[role]]
            for sheet in named or sheets:
                frame = pd.read_excel(book, sheet, header=None, dtype=object, na_filter=False)
                if min(frame.shape) > 1:  # no cover sheet
                    break
    except SyntaxError as error:
        raise DataError(f"it is not a valid workbook: {error}") from error
    if len(sheets) > 1:
        notes.append(f"{path.name}: {role} from the sheet {sheet!r}, of {listed(sheets)}")
    return frame.to_csv(header=False, index=False, lineterminator="\n").encode()


def _check_size(path: Path) -> None:
    from openpyxl.utils import column_index_from_string

    with zipfile.ZipFile(path) as archive:
        check_expansion(
            sum(member.file_size for member in archive.infolist()), path.stat().st_size, ratio=200
        )
        for name in archive.namelist():
            content = archive.read(name) if "worksheets/" in name else b""
            letters = set(re.findall(rb' r="([A-Z]{1,3})\d+"', content))
            width = max((column_index_from_string(column.decode()) for column in letters), default=1)
            height = max(map(int, re.findall(rb'row r="(\d+)"', content)), default=0)
            if width * height > max(FREE_CELLS, len(content)):
                raise DataError(
                    f"a sheet spans {height:,} rows by {width:,} columns, nearly all of them empty"
                )
