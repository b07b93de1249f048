"""The positional `launch` that `sparse.runs` imports, over `runtime.kernel`. Nothing else may use it."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

from sparsegnn.kernels.cpu.runtime.abi import Pointer
from sparsegnn.kernels.cpu.runtime.kernel import Factory, Kernel
from sparsegnn.kernels.cpu.runtime.threads import Grid


@cache
def _typed(factory: Factory, *constants: Any) -> tuple[Kernel, list[str]]:
    @wraps(factory)
    def typed(*constants: Any) -> Callable[..., None]:
        body = factory(*constants)
        body.__annotations__ = {
            name: Pointer if kind is Any else kind for name, kind in body.__annotations__.items()
        }
        return body

    return Kernel(typed, *constants), list(factory(*constants).__annotations__)[3:-1]


def launch(kernel: tuple[Any, ...], arguments: Sequence[Any], rows: int) -> None:
    """Run (factory, *constants) as one block."""
    typed, names = _typed(*kernel)
    typed.launch(Grid(rows), **dict(zip(names, arguments, strict=True)))
