"""Column names: how they are compared, and the ones that have a conventional meaning."""

import re
import unicodedata

SOURCE = ("source", "src", "from", "sourceid", "srcid", "fromid", "fromnodeid", "fromnode", "startid", "head")
TARGET = ("target", "dst", "to", "targetid", "dstid", "toid", "tonodeid", "tonode", "endid", "tail", "dest")
ID = ("id", "nodeid", "node", "vertex", "vertexid")
LABEL = ("label", "class", "target")
SPLIT = ("split", "set", "subset", "partition")


def plain(name: str) -> str:
    """`name` without letter case, punctuation or a type suffix: "~From Id:int" is "fromid"."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"(?<=\w):[a-z]+$|[\W_]", "", name)


def names_an_id(name: str) -> bool:
    """Like "id", "user_id", "userId" or "index"; or blank, as pandas leaves the name of its index."""
    words = re.sub(r"(?<=[a-z])(?=I[dD]\b)", " ", name).casefold()
    return bool(re.search(r"(^|[\W_])(id|uuid|guid)(:\w*)?$|^(index|idx|unnamed: \d+|)$", words))


def listed(names: list[str], limit: int = 8) -> str:
    """The first `limit` of `names` for a message, as in "a, b and 3 more"."""
    shown = ", ".join(name if name.isprintable() and name else repr(name) for name in names[:limit])
    return shown + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
