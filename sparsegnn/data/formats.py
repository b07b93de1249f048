"""What a file holds, judged by its first bytes, and a stream of its contents."""

import lzma
import re
import zipfile
from pathlib import Path
from typing import Any

import pyarrow as pa

from sparsegnn.data.errors import DataError, listed
from sparsegnn.data.limits import check_expansion

_COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz", ".zip": "zip"}
_XML = rb"\s*<(\?xml|!|graphml|gexf)"
# The first that matches names the format.
_SIGNATURES = {
    "Parquet": rb"PAR1",
    "Matrix Market": rb"(?i)%%?MatrixMarket",
    "GraphML": rb"(?s)(?=%b).*<graphml" % _XML,
    "GEXF": rb"(?s)(?=%b).*<gexf" % _XML,
    "GML": rb"(\s*(#|Creator|Version).*\n)*\s*graph\s*\[",
    "HTML": rb"(?i)\s*<(!doctype html|html|table)\b",
    "XML": _XML,
    "JSON": rb'\s*(\{\s*["}]|\[\s*[\[{"])',
    "Pajek": rb"(?i)(%.*\n)*\s*\*(vertices|network)\b",
    "DOT": rb"\s*(strict\s+)?(di)?graph\b[^\n,;\t]*\s*\{",
    "RDF Turtle": rb"\s*@(prefix|base)\s+\S*\s*<",
    "PDF": rb"%PDF-",
    "HDF5": rb"\x89HDF",
    "MATLAB": rb"MATLAB \d",
    "SQLite": rb"SQLite format",
    "Feather": rb"ARROW1|FEA1",
    "NumPy .npy": rb"\x93NUMPY",
    "pickle": rb"\x80[\x02-\x05]",
    "old Excel (.xls)": rb"\xd0\xcf\x11\xe0",
    "zip": rb"PK\x03\x04",
    "gzip": rb"\x1f\x8b",
    "tar": rb"(?s).{257}ustar",
    "binary": rb"(?s).*\x00\x00\x00\x00",
}
_SUFFIXES = {
    ".graphml": "GraphML",
    ".gexf": "GEXF",
    ".gml": "GML",
    ".mtx": "Matrix Market",
    ".adjlist": "adjacency list",
    ".ods": "OpenDocument",
    ".xlsb": "binary Excel",
    ".docx": "Word",
    ".numbers": "Apple Numbers",
    ".rds": "R data",
    ".rdata": "R data",
    ".dta": "Stata",
    ".sav": "SPSS",
    ".avro": "Avro",
    ".orc": "ORC",
    ".json": "JSON",
    ".pkl": "pickle",
    ".pt": "PyTorch",
    ".pth": "PyTorch",
    ".npz": "NumPy .npz",
    ".7z": "7-Zip",
    ".rar": "RAR",
}
NETWORKS = ("GraphML", "GML", "GEXF")


def format_of(path: Path) -> str:
    """The name of the file's format, whether or not it can be read. "text" if nothing marks it."""
    if path.is_dir():
        if (path / "_delta_log").exists():  # its files include rows that were deleted
            return "Delta Lake"
        return "Parquet" if parquet_files(path) else "folder"
    inner = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    if by_suffix := _SUFFIXES.get(inner.suffix.lower()):
        return by_suffix
    with open_bytes(path) as file:
        start = file.read(2048).removeprefix(b"\xef\xbb\xbf")
    found = next((name for name, signature in _SIGNATURES.items() if re.match(signature, start)), "text")
    return "Excel" if found == "zip" and path.suffix.lower() in (".xlsx", ".xlsm") else found


def parquet_files(path: Path) -> list[Path]:
    """The parts in a folder, in the order of their numbers; or else `path` itself."""
    if not path.is_dir():
        return [path]
    parts = [
        part
        for part in path.rglob("*.parquet")
        if not re.search(r"(^|/)[._]", part.relative_to(path).as_posix())
    ]
    return sorted(parts, key=lambda part: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(part)))


def open_bytes(path: Path) -> Any:
    """A binary stream of the file's contents, decompressed according to its suffix."""
    compression = _COMPRESSED.get(path.suffix.lower())
    if compression == "zip":
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
            if len(members) != 1:
                raise DataError(f"it must hold one table, but holds {listed(members) or 'nothing'}")
            return archive.open(members[0])
    if compression == "xz":
        return lzma.open(path)
    return pa.input_stream(path, compression=compression)


def read_whole(path: Path) -> bytes:
    """The contents of a file that has to be parsed at once, unless they are out of all proportion to it."""
    pieces = []
    size = 0
    with open_bytes(path) as file:
        while piece := file.read(1 << 24):
            pieces.append(piece)
            size += len(piece)
            check_expansion(size, path.stat().st_size, ratio=200)
    return b"".join(pieces)
