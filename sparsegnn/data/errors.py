"""Errors that name an option in the way that their reader gives it: as a keyword, or as a flag.

A message is a list of plain strings and `option`s. The strings are never searched or rewritten, so a file or a
column that happens to look like a flag appears as the user wrote it. Nothing here imports torch.
"""

from typing import NamedTuple

_NO_VALUE = object()


class Wording(NamedTuple):
    """One phrase, as written for a Python caller and for the command line."""

    python: str
    command_line: str


def option(name: str, value: object = _NO_VALUE) -> Wording:
    """The option with the keyword `name`, alone or set to `value`. `...` stands for a value of the user's choice.

    >>> option("batch_size", 1024)
    Wording(python='batch_size=1024', command_line='--batch-size 1024')
    >>> option("header", False)
    Wording(python='header=False', command_line='--no-header')
    """
    flag = name.replace("_", "-")
    if value is _NO_VALUE:
        return Wording(name, f"--{flag}")
    if value is ...:
        return Wording(f"{name}=...", f"--{flag}")
    if isinstance(value, bool):
        return Wording(f"{name}={value}", f"--{flag}" if value else f"--no-{flag}")
    typed = ",".join(map(str, value)) if isinstance(value, list) else value
    return Wording(f"{name}={value!r}", f"--{flag} {typed}")


def phrase(*parts: str | Wording) -> Wording:
    """`parts`, one after another. A string is the same for both readers."""
    worded = [Wording(part, part) if isinstance(part, str) else part for part in parts]
    return Wording("".join(part.python for part in worded), "".join(part.command_line for part in worded))


class UserError(ValueError):
    """An error that the user can put right. `str` gives one line for Python; `wording` has both forms."""

    def __init__(self, *parts: str | Wording) -> None:
        self.wording = Wording(*map(one_line, phrase(*parts)))
        super().__init__(self.wording.python)


class DataError(UserError):
    """Input that cannot be used. The message is one line that names the cause."""


def listed(names: list[str], limit: int = 8) -> str:
    """The first `limit` of `names` for a message, as in "a, b and 3 more"."""
    shown = ", ".join(name if name.isprintable() and name else repr(name) for name in names[:limit])
    return shown + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def one_line(text: str) -> str:
    """`text` with a space for each line break."""
    return " ".join(line.strip() for line in text.splitlines())


def wording_of(error: BaseException) -> Wording:
    """The message of any error, for both readers."""
    return error.wording if isinstance(error, UserError) else phrase(str(error) or type(error).__name__)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. torch's CPU allocator raises a plain `RuntimeError`."""
    signs = ("DefaultCPUAllocator", "bad_alloc", "out of memory", "Cannot allocate memory")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )
