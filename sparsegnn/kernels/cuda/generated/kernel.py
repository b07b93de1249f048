"""From a program to Triton functions, which have no file."""

import hashlib
import linecache
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.language.extra import libdevice

from sparsegnn.formula import Program
from sparsegnn.kernels.cuda import blocks, scores
from sparsegnn.kernels.cuda.generated.body import Body
from sparsegnn.kernels.cuda.generated.layout import Layout
from sparsegnn.kernels.cuda.generated.passes import compared, passes_of
from sparsegnn.kernels.cuda.generated.source import Source
from sparsegnn.kernels.cuda.launchers import Launcher, launcher
from sparsegnn.kernels.cuda.tiles import Tile

_HELPERS = (blocks.advance, blocks.fetch, blocks.largest, blocks.running_max, blocks.segment, scores.is_kept)
_GLOBALS = {"__name__": __name__, "tl": tl, "libdevice": libdevice} | {f.fn.__name__: f for f in _HELPERS}
# By default NVIDIA's library takes denormal numbers for 0, so that their logarithm is infinite.
_DENORMALS = {"enable_reflect_ftz": False} if torch.version.hip is None else {}


class Kernel(NamedTuple):
    """One pass, ready to launch."""

    launch: Launcher
    tile: Tile
    body: Body
    has_totals: bool


@lru_cache(maxsize=1024)
def kernels_of(program: Program, double: bool, strided: frozenset[int]) -> tuple[Kernel, ...]:
    """The kernels that together compute the outputs. Triton compiles each on its first launch."""
    # Whether a product is fused with a sum depends on its other uses, which differ in a derivative.
    is_compared = bool(compared(program.origin))
    kernels = []
    for walk in passes_of(program, double):
        body = Body(walk, strided)
        layout = Layout(body)
        source = Source(body, layout)
        name = f"generated_{hashlib.sha256(source.text('').encode()).hexdigest()[:16]}"
        launch = _define(
            name, source.text(name), tuple(source.unspecialized), tuple(source.strides), is_compared
        )
        kernels.append(Kernel(launch, layout.tile, body, source.has_totals))
    return tuple(kernels)


@cache  # never emptied: a CUDA graph may still launch the kernel
def _define(
    name: str, text: str, sizes: tuple[str, ...], strides: tuple[str, ...], is_compared: bool
) -> Launcher:
    """Triton reads source through `linecache`, which keeps an entry that has no modification time."""
    filename = f"<{name}>"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    namespace: dict[str, Any] = dict(_GLOBALS)
    exec(compile(text, filename, "exec"), namespace)
    options = {"enable_fp_fusion": not is_compared, **_DENORMALS}
    return launcher(namespace[name], sizes=sizes, strides=strides, options=options)
