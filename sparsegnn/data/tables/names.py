"""Column names: how they are compared, and the ones that have a conventional meaning."""

import re
import unicodedata
from functools import lru_cache

SOURCE = ("source", "src", "from", "sourceid", "srcid", "fromid", "fromnodeid", "fromnode", "startid", "head")
TARGET = ("target", "dst", "to", "targetid", "dstid", "toid", "tonodeid", "tonode", "endid", "tail", "dest")
FIRST = ("sourcenodeid", "sourcenode", "sender", "origin", "subject", "node1", "id1", "u")
SECOND = ("targetnodeid", "targetnode", "receiver", "recipient", "destination", "object", "node2", "id2", "v")
MEASURES = ("weight", "w", "value", "amount", "count", "score", "rating", "time", "timestamp", "date", "year")
COUNTER = re.compile(r"|id|edgeid|index|unnamed0|indexlevel0")
INDEX = re.compile(r"__index_level_\d+__|Unnamed: \d+(\.\d+)?")  # pandas' row labels, saved by accident
ID = ("id", "nodeid", "node", "vertex", "vertexid")
LABEL = ("label", "class", "target")
SPLIT = ("split", "set", "subset", "partition")
# Words for the part that a node plays in an edge, which say nothing of its kind.
ROLES = (
    r"friend|neighbou?r|follow\w*|parent|child|cit(e|ing)\w*|sender|receiver|recipient|pay(er|ee)|call(er|ee)"
    r"|manager|boss|subject|object|origin|destination|reference|contact|partner|peer|left|right|first|second|other"
)
_NO_KIND = {*SOURCE, *TARGET, *ID, "start", "end", "tgt", "in", "out", "idx", "index", "no", "key", "col"}
FEW = 20  # up to this many distinct values prove nothing about ids or free text


@lru_cache(maxsize=2**17)
def plain(name: str) -> str:
    """`name` without letter case, punctuation or a type suffix: "~From Id:int" is "fromid"."""
    name = re.sub(r"(?<=id)\(\w*\)$", "", unicodedata.normalize("NFKC", name).casefold())  # Neo4j's id space
    return re.sub(r"(?<=\w):[a-z]+$|[\W_]", "", name)


def names_an_id(name: str) -> bool:
    """Like "id", "user_id", "userId" or "index"; or blank, as pandas leaves the name of its index."""
    words = re.sub(r"(?<=[a-z])(?=I[dD]\b)", " ", name).casefold()
    return bool(re.search(r"(^|[\W_])(id|uuid|guid)(:\w*|\(\w*\))?$|^(index|idx|unnamed: \d+|)$", words))


def kind_of(name: str) -> str:
    """The kind of node in a column's name: "user" in "user_id", "fromUser2" and ":START_ID(User)"."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|:[a-z]+$", " ", name).casefold())
    words = [re.sub(r"(?<=...)id$|(?<!s)s$", "", word) for word in words if word not in _NO_KIND]
    return "".join(word for word in words if len(word) > 1 and word not in _NO_KIND)
