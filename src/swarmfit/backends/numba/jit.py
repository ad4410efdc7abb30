"""Decorators that compile kernels, and the on-disk cache of compiled code.

Numba invalidates its cache only when a kernel's own file changes, not when an inlined helper does.
The cache directory is therefore named by a digest of all kernel sources.
"""

import hashlib
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from tempfile import TemporaryFile
from typing import Any

import numba
from filelock import FileLock
from numba.core import config, event
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic, register_jitable
from platformdirs import user_cache_dir

from swarmfit.backends import formulas

if vars(config)["DISABLE_JIT"]:
    raise ImportError("NUMBA_DISABLE_JIT is set, and the kernels cannot run uncompiled")

# Kernels allocate nothing, so they need no reference counts.
JIT_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
INLINE_OVERLOAD_OPTIONS: dict[str, Any] = {"jit_options": {"forceinline": True, **JIT_OPTIONS}}

jit_inline: Callable[[Callable[..., Any]], Any] = register_jitable(forceinline=True, **JIT_OPTIONS)
"""A decorator for a small function that kernels call. It is always inlined."""

jit_helper: Callable[[Callable[..., Any]], Any] = register_jitable(**JIT_OPTIONS)
"""A decorator for a large function that kernels call. LLVM decides whether to inline it."""

jit_intrinsic: Any = intrinsic  # Numba's annotations treat the typing context as an argument.
"""A decorator for a function that emits LLVM IR. Its parameters are numba types."""

for _, _formula in inspect.getmembers(formulas, inspect.isfunction):
    if _formula.__module__ == formulas.__name__:
        jit_inline(_formula)


def jit_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that Python calls. It compiles on first use, and releases the GIL."""
    cache_directory = _get_cache_directory()
    dispatcher: Any = numba.njit(function, nogil=True, **JIT_OPTIONS)
    if cache_directory is not None:
        with _override_config(CACHE_DIR=str(cache_directory)):
            dispatcher._cache = _BestEffortCache(function)
    load_or_compile = dispatcher.compile

    def compile_with_lock(signature: Any) -> Any:
        """Hold a file lock, so that one concurrent process compiles and the others load."""
        with ExitStack() as stack:
            # The loops are already vectorized and unrolled, so -O3 would only add compile time.
            level = type(vars(config)["OPT"])(2)
            stack.enter_context(_override_config(OPT=level, LOOP_VECTORIZE=0))
            if cache_directory is not None:
                with suppress(OSError):
                    stack.enter_context(FileLock(cache_directory / "lock"))
            stack.enter_context(event.install_listener("numba:compile", _CompileListener()))
            return load_or_compile(signature)

    dispatcher.compile = compile_with_lock
    return dispatcher


class _BestEffortCache(FunctionCache):
    """A cache in which a corrupt file or a full disk only causes a recompilation."""

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # Unpickling a corrupt file can raise any exception.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError, EOFError, UnpicklingError):
            super().save_overload(signature, result)


@contextmanager
def _override_config(**settings: Any) -> Iterator[None]:
    """Override numba's settings under its compiler lock, so that other code is unaffected."""
    with global_compiler_lock:
        previous_settings = {name: getattr(config, name) for name in settings}
        vars(config).update(settings)
        try:
            yield
        finally:
            vars(config).update(previous_settings)


@cache
def _get_cache_directory() -> Path | None:
    """Create and return the cache directory of these sources, or `None` if it is not writable."""
    sources = [Path(formulas.__file__), *sorted(Path(__file__).parent.glob("*.py"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    root = vars(config)["CACHE_DIR"] or user_cache_dir("swarmfit")
    try:
        (directory := Path(root, f"kernels-{digest[:16]}")).mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=directory).close()
    except OSError:
        return None
    return directory


class _CompileListener(event.Listener):
    def on_start(self, event: Any) -> None:
        _log_compilation_once()

    def on_end(self, event: Any) -> None:
        pass


@cache
def _log_compilation_once() -> None:
    is_cached = _get_cache_directory() is not None
    advice = "Later runs reuse them." if is_cached else "To cache them, set NUMBA_CACHE_DIR."
    logging.getLogger("swarmfit").warning(f"Compiling kernels for this processor. {advice}")
