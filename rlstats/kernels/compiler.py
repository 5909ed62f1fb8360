"""`@kernel`: compile a loop with numba once, and afterwards run it without importing numba.

Importing numba and waking its cache costs about 0.7 s, which is more than scanning 4 GB. So the machine code
is kept in a cache of our own, loaded through llvmlite and called through ctypes, which releases the GIL.
Entries are checksummed and renamed into place, so racing ranks and damaged files are harmless. That leans on
options that numba keeps private: should they fail, the kernel runs under plain `njit`, to the same bits.
A kernel takes C-contiguous native arrays, ints and floats, and returns None, an int or a float. It cannot
allocate or raise, and nothing checks its indices. It may call other kernels of its own module only, because
the cache is keyed on that module's source.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from rlstats.errors import lacks_memory, log

P = ParamSpec("P")
R = TypeVar("R")

# (dtype, dimensions) for an array; ("int64", 0) or ("float64", 0) for a number.
Signature = tuple[tuple[Any, int], ...]

_OPTIONS = {"error_model": "numpy"}
_BARE = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "no_rewrites": True}
_SCALARS: dict[str, Any] = {"int64": ctypes.c_int64, "float64": ctypes.c_double, "void": None}
_RESULTS = {"None": "void", "int": "int64", "float": "float64"}
# The interpreter gets through this many values in a quarter of a second, where compiling takes seconds.
_INTERPRETED_VALUES = 100_000
_lock = threading.RLock()
_keep_alive: list[object] = []


class _AllocatesError(TypeError):
    """A mistake in a kernel, which no fallback should hide."""


class Kernel(Generic[P, R]):
    """A loop that is compiled for each signature when it is first called with it."""

    def __init__(self, function: Callable[P, R], interpreted_values: int = 0) -> None:
        self.python, self._interpreted_values = function, interpreted_values
        self._entries: dict[Signature, Callable[..., R]] = {}
        self._twins: dict[Callable[[Any], Any], Any] = {}
        functools.update_wrapper(self, function)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        signature, words = _marshal(args)
        entry = self._entries.get(signature)
        return entry(*words) if entry else self._call_without_entry(args)

    def bind(self, *leading: Any, is_brief: bool = False) -> Callable[..., R]:
        """Fix the first arguments. Each array costs about a microsecond to pass; these cost it once.

        A brief call keeps the GIL, since getting it back from another thread would take longer than the call.
        """
        fixed_signature, fixed_words = _marshal(leading)
        entries: dict[Signature, Callable[..., R]] = {}

        def call(*args: Any) -> R:
            signature, words = _marshal(args)
            if signature not in entries:
                entry: Any = self._entries.get(fixed_signature + signature)
                if entry is None:
                    return self._call_without_entry(leading + args)
                entries[signature] = _keeping_the_gil(entry) if is_brief else entry
            return entries[signature](*fixed_words, *words)

        return call

    def _call_without_entry(self, args: Sequence[Any]) -> R:
        """Call the kernel with a new signature: interpreted, loaded, compiled or under `njit`."""
        signature, words = _marshal(args)
        c_types = [_SCALARS.get(word, ctypes.c_void_p) for part in signature for word in _words(*part)]
        # Numbers become int or float, as they do for the compiled function.
        args = [arg if isinstance(arg, np.ndarray) else _marshal([arg])[1][0] for arg in args]
        with _lock:
            self._interpreted_values -= max(1, *map(np.size, args))
            function: Callable[..., R]
            if signature in self._entries:
                function, args = self._entries[signature], words
            elif self._interpreted_values >= 0 and not _cache_path(self, signature).exists():
                with np.errstate(all="ignore"):
                    result: R = self.twin(_as_it_is)(*args)
                return result
            elif address := self._address(signature):
                prototype = ctypes.CFUNCTYPE(_SCALARS[self.result], *c_types)
                self._entries[signature] = prototype(address)
                function, args = self._entries[signature], words
            else:
                function = _plainly_compiled(self, args)
        return function(*args)

    def _address(self, signature: Signature) -> int | None:
        if _plain_njit in self._twins:
            return None
        try:
            return _address(self, signature)
        except Exception as error:
            if lacks_memory(error) or isinstance(error, _AllocatesError):
                raise
            log.debug("cannot cache %s", self.python.__name__, exc_info=error)
            _announce_fallback()
            return None

    @property
    def result(self) -> str:
        annotation = self.python.__annotations__["return"]
        return _RESULTS[getattr(annotation, "__name__", str(annotation))]

    def twin(self, decorate: Callable[[Any], Any]) -> Any:
        """Return the decorated function. The kernels that it calls are decorated in the same way."""
        if decorate not in self._twins:
            function: Any = self.python
            scope = dict(function.__globals__)
            for name in function.__code__.co_names:
                if isinstance(scope.get(name), Kernel):
                    scope[name] = scope[name].twin(decorate)
            self._twins[decorate] = decorate(types.FunctionType(function.__code__, scope, function.__name__))
        return self._twins[decorate]


def kernel(function: Callable[P, R]) -> Kernel[P, R]:
    return Kernel(function)


def interpretable_kernel(function: Callable[P, R]) -> Kernel[P, R]:
    """Make a kernel that a small job interprets, to save compiling. Python must give the same bits."""
    return Kernel(function, _INTERPRETED_VALUES)


class _ForeignCall(Kernel[Any, int]):
    def twin(self, decorate: Callable[[Any], Any]) -> Any:
        if decorate not in (_bare_njit, _plain_njit):
            return self.python
        from llvmlite import ir
        from numba import extending, int64

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            prototype = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 6)
            return builder.call(builder.inttoptr(arguments[0], prototype.as_pointer()), arguments[1:])

        return extending.intrinsic(lambda _, address, a, b, c, d, e, f: (int64(*[int64] * 7), generate))


@_ForeignCall
def call_c(address: int, *arguments: int) -> int:
    """Call a C function with six integers, from a kernel. A function that takes fewer ignores the rest."""
    return int(ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(address)(*arguments))


def c_address(name: str, library: ctypes.CDLL | None = None) -> int:
    """Return the address for `call_c` of a function in a library, or else in the C library."""
    return ctypes.cast((library or ctypes.CDLL(None))[name], ctypes.c_void_p).value or 0


def _as_it_is(function: Any) -> Any:
    return function


def _keeping_the_gil(entry: Any) -> Any:
    return ctypes.cast(entry, ctypes.PYFUNCTYPE(entry.restype, *entry.argtypes))


def _bare_njit(function: Any) -> Any:
    """Compile a function that only other compiled functions can call."""
    import numba

    return numba.njit(function, **_BARE, **_OPTIONS)


def _plain_njit(function: Any) -> Any:
    import numba

    return numba.njit(function, nogil=True, **_OPTIONS)


def _plainly_compiled(target: Kernel[Any, Any], args: Sequence[Any]) -> Any:
    import numba

    with _jit_enabled():
        target.twin(_plain_njit).compile(tuple(map(numba.typeof, args)))
    return target.twin(_plain_njit)


def _marshal(args: Sequence[Any]) -> tuple[Signature, list[Any]]:
    """Return the signature of some arguments, and the values that the C function takes for them."""
    signature: list[tuple[Any, int]] = []
    words: list[Any] = []
    for arg in args:
        if isinstance(arg, np.ndarray):
            if not arg.ndim:
                raise TypeError("kernels take numbers, not 0-d arrays")
            words.append(_address_of(arg))
            words += arg.shape
            signature.append((arg.dtype, arg.ndim))
        elif isinstance(arg, float | np.floating):
            words.append(float(arg))
            signature.append(("float64", 0))
        else:
            words.append(arg.__index__())
            signature.append(("int64", 0))
    return tuple(signature), words


def _address_of(array: NDArray[Any]) -> int:
    flags = array.flags
    if not flags.c_contiguous:
        raise TypeError("kernels take C-contiguous arrays")
    if not array.size:
        return 0
    # Several times as fast as `array.ctypes`, but it refuses read-only arrays.
    return ctypes.addressof(ctypes.c_char.from_buffer(array)) if flags.writeable else array.ctypes.data  # type: ignore[arg-type]


def _words(dtype: Any, ndim: int) -> list[str]:
    """Return the C arguments that stand for one Python argument: a number, or a pointer and a shape."""
    if ndim and not (dtype.isnative and dtype.kind in "biuf" and dtype.name not in ("float16", "float128")):
        raise TypeError(f"kernels cannot take {dtype} arrays")
    return [f"*{dtype.name}", *["int64"] * ndim] if ndim else [dtype]


@contextlib.contextmanager
def _jit_enabled() -> Iterator[None]:
    """Override NUMBA_DISABLE_JIT, which is for debugging one's own code. Interpreted, a scan takes days."""
    from numba import config

    with _lock:
        disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
        try:
            yield
        finally:
            config.DISABLE_JIT = disabled


def _numba_settings() -> list[tuple[str, str]]:
    """Return numba's environment variables that may change the machine code, as NUMBA_OPT does."""
    harmless = ("NUMBA_CACHE_DIR", "NUMBA_DISABLE_JIT", "NUMBA_NUM_THREADS", "NUMBA_THREADING_LAYER")
    return sorted(
        item for item in os.environ.items() if item[0].startswith("NUMBA_") and item[0] not in harmless
    )


def _address(target: Kernel[Any, Any], signature: Signature) -> int:
    """Load a kernel's machine code, which is compiled and stored first if the cache lacks it."""
    from llvmlite import binding

    path = _cache_path(target, signature)
    stored = b""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
    entry = stored[32:]
    if hashlib.sha256(entry).digest() != stored[:32]:
        _announce_compilation()
        with _jit_enabled():
            compiled = _compile(target, signature)
        module = _standalone(compiled.inspect_llvm())
        entry = compiled.native_name.encode() + b"\n" + _machine().emit_object(module)
        _store(path, hashlib.sha256(entry).digest() + entry)
    symbol, _, code = entry.partition(b"\n")
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _keep_alive.append(engine)
    return int(engine.get_function_address(symbol.decode()))


def _compile(target: Kernel[Any, Any], signature: Signature) -> Any:
    """Wrap the kernel in a C function that rebuilds each array from its pointer and shape."""
    import numba

    names: list[str] = []
    arguments = []
    c_types = []
    for dtype, ndim in signature:
        own = [f"a{len(names) + i}" for i in range(ndim + 1)]
        arguments.append(f"carray({own[0]}, ({', '.join(own[1:])},))" if ndim else own[0])
        names += own
        for word in _words(dtype, ndim):
            scalar = numba.from_dtype(np.dtype(word.lstrip("*")))
            c_types.append(numba.types.CPointer(scalar) if word.startswith("*") else scalar)
    scope = {"carray": numba.carray, "target": target.twin(_bare_njit), "__name__": __name__}
    exec(f"def entry({', '.join(names)}): return target({', '.join(arguments)})", scope)
    return numba.cfunc(getattr(numba.types, target.result)(*c_types), **_OPTIONS)(scope["entry"])


def _standalone(assembly: str) -> Any:
    """Cut the ties to numba's runtime. It is called only to raise or to free memory, so never by a kernel."""
    from llvmlite import binding

    module = binding.parse_assembly(assembly)
    ties = [f.name for f in module.functions if f.is_declaration and f.name.startswith(("numba_", "NRT_"))]
    if any("alloc" in name.lower() for name in ties):
        raise _AllocatesError("kernels cannot allocate: pass scratch arrays in")
    traps = "".join(f"define void @{name}() {{ call void @llvm.trap() unreachable }}\n" for name in ties)
    module.link_in(binding.parse_assembly(f"declare void @llvm.trap()\n{traps}"))
    return module


def _machine() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    cpu, features = _processor()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu, features, opt=3, codemodel="jitdefault", jit=True)


@functools.cache
def _processor() -> tuple[str, str]:
    from llvmlite import binding

    try:
        return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    except RuntimeError:
        return binding.get_host_cpu_name(), ""


@functools.cache
def _cache_name(target: Kernel[Any, Any], signature: Signature) -> str:
    import llvmlite

    function = target.python
    key = hashlib.sha256(repr((signature, _processor(), llvmlite.__version__, _numba_settings())).encode())
    for source in (__file__, function.__code__.co_filename):
        key.update(Path(source).read_bytes())
    return f"{function.__name__}-{key.hexdigest()[:24]}.kernel"


def _cache_path(target: Kernel[Any, Any], signature: Signature) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("RLSTATS_CACHE_DIR") or os.environ.get("NUMBA_CACHE_DIR") or f"{home}/rlstats"
    return Path(folder, _cache_name(target, signature))


def _store(path: Path, content: bytes) -> None:
    temporary = path.with_suffix(f".{os.urandom(6).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(content)
        temporary.replace(path)
    except OSError:
        log.debug("cannot keep compiled kernels in %s", path.parent)
        with contextlib.suppress(OSError):
            temporary.unlink()


@functools.cache
def _announce_compilation() -> None:
    log.info("compiling kernels for this processor; later runs load them from the cache")


@functools.cache
def _announce_fallback() -> None:
    log.warning("this numba's kernels cannot be cached, so each run compiles its own. Upgrade rlstats.")
