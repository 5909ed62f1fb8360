"""Processor instructions that kernels call like functions. They take addresses, and check nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rlstats.kernels.compiler import Kernel


class Instruction(Kernel[..., None]):
    """`emit` gets llvmlite's builder and the arguments, as 64-bit integers."""

    def __init__(self, emit: Callable[..., None]) -> None:
        super().__init__(emit)

    def twin(self, decorate: Callable[[Any], Any]) -> Any:
        from numba import extending, types

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            self.python(builder, *arguments)
            return context.get_dummy_value()

        if self.python.__code__.co_argcount == 2:
            return extending.intrinsic(lambda _, a: (types.void(types.int64), generate))
        return extending.intrinsic(lambda _, a, b, c: (types.void(*[types.int64] * 3), generate))


def _pointer(builder: Any, address: Any) -> Any:
    from llvmlite import ir

    return builder.inttoptr(address, ir.IntType(8).as_pointer())


@Instruction
def prefetch(builder: Any, address: Any) -> None:
    """Start to load a cache line, without waiting for it."""
    from llvmlite import ir
    from numba.core import cgutils

    pointer, word = _pointer(builder, address), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, word(0), word(2), word(1)])  # To read, into the second level, data.


@Instruction
def copy(builder: Any, target: Any, source: Any, size: Any) -> None:
    from numba.core import cgutils

    cgutils.raw_memcpy(builder, _pointer(builder, target), _pointer(builder, source), size, 1)


@Instruction
def fill(builder: Any, target: Any, byte: Any, size: Any) -> None:
    from llvmlite import ir
    from numba.core import cgutils

    cgutils.memset(builder, _pointer(builder, target), size, builder.trunc(byte, ir.IntType(8)))
