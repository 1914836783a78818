"""Writes the programs that a job runs to the spool, with the arguments and results of some calls.

This file runs in the job's own Python, and uses JAX's private interfaces. It changes nothing that
the job computes, and lets none of its own errors reach the job.

For each program the spool gets `KEY.hlo`. For each recorded call it gets a `.bin` file, with the
bytes of the arguments and then those of each copy of the result. Each process appends what it has
written, or could not write, to its own `.jsonl` file.
"""

import contextlib
import hashlib
import io
import json
import os
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import pjit, stages
from jax._src.interpreters import mlir, pxla
from jaxlib import _hlo, _jax  # pyright: ignore[reportAttributeAccessIssue]

from ..frontends.jax_runtime import compile_options, describe, host_copies, profile_name

_WATCHED_CALLS, _WATCHED_CALLS_OF_AN_OP = 1024, 64
"""After this many calls, a program goes back to JAX's fast path, on which nothing is seen. The
second is for JAX's own small programs, of which code that runs op by op has hundreds."""
_SMALL_BYTES = 1 << 20
"""A call whose arrays take no more than this is cheap enough to scan for NaNs every time."""
_BLOCK_BYTES = 4096
_NOT_COMPILED_HERE = (
    "it was loaded as an executable, or compiled before the recording began, so its module is not "
    "known; let the job compile it, or give the function to difftest.check"
)
_JAX = os.path.dirname(jax.__file__) + os.sep
_HIDDEN = (_JAX, contextlib.__file__, "<frozen")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts"))


@dataclass
class _Tally:
    """What this process has seen of one distinct program."""

    key: str
    bytes_per_call: int
    most_calls: int
    calls: int = 0
    digests: set[bytes] = field(default_factory=set)
    """A digest of the arrays of each recorded call."""
    has_non_finite: bool = False
    is_closed: bool = False


@dataclass
class _Compilation:
    lowering: Any
    options: dict[str, Any]
    tally: _Tally | None = None


def _place() -> str:
    """The innermost line of the user's own code, or else of any code outside JAX."""
    frame, outside_jax = sys._getframe(), ""
    while frame := frame.f_back:
        file = frame.f_code.co_filename
        if file != __file__ and not file.startswith(_HIDDEN):
            if not file.startswith(_LIBRARIES) and "site-packages" not in file:
                return f"{file}:{frame.f_lineno}"
            outside_jax = outside_jax or f"{file}:{frame.f_lineno}"
    return outside_jax


def _context() -> dict[str, str]:
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0].lstrip(":")
    return {"place": _place(), "test": test}


def _hlo_text(lowering: Any) -> str:
    """The job converts its own StableHLO, which another version of jaxlib might not read."""
    module, shapes, data = (
        lowering.stablehlo(),
        lowering.compile_args["shape_poly_state"],
        io.BytesIO(),
    )
    if shapes is not None and shapes.uses_dim_vars:
        module = mlir.refine_polymorphic_shapes(module)
    module.operation.write_bytecode(data)
    converted = _jax.mlir.mlir_module_to_xla_computation(data.getvalue(), False, False)
    options = _hlo.HloPrintOptions()
    options.print_large_constants, options.print_operand_shape = True, False
    partitions = lowering.compile_args["num_devices"]  # The conversion drops this.
    header = f", num_partitions={partitions}" if partitions > 1 else ""
    return converted.get_hlo_module().to_string(options).replace("\n", f"{header}\n", 1)


def _has_non_finite(arrays: Sequence[Any]) -> bool:
    inexact = (x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact))
    with np.errstate(all="ignore"):
        return not all(np.isfinite(x).all() for x in inexact)


def _raw(array: Any) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class CallRecorder:
    def __init__(self, spool: str, calls: int, max_bytes: int) -> None:
        self.spool, self.calls, self.max_bytes = Path(spool), calls, max_bytes
        self._compilations: Any = weakref.WeakKeyDictionary()
        self._tallies: dict[str, _Tally] = {}
        self._patched: list[tuple[Any, str, Any]] = []
        self._lock, self._thread = threading.RLock(), threading.local()

    def install(self) -> None:
        self._patch(pxla.MeshComputation, "compile", self._compile)
        self._patch(pxla.ExecuteReplicated, "__call__", self._execute)
        self._patch(pxla.MeshExecutable, "create_cpp_call", self._fast_call)
        # While this is true, jit does not move a function to its fast path in C++.
        self._patch(pjit, "_need_to_rebuild_with_fdo", lambda f, *a: f(*a) or self._wants_more())

    def uninstall(self) -> None:
        while self._patched:
            setattr(*self._patched.pop())

    def _patch(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        self._patched.append((owner, name, original))
        setattr(owner, name, lambda *args, **kwargs: hook(original, *args, **kwargs))

    def _wants_more(self) -> bool:
        """Whether the program that this thread ran last is still being watched."""
        return bool(self._patched) and getattr(self._thread, "wants_more", False)

    def _compile(
        self, original: Any, lowering: Any, compiler_options: Any = None, **rest: Any
    ) -> Any:
        executable = original(lowering, compiler_options, **rest)
        with self._reporting(lowering._name):
            if executable.out_avals and not self._compilations.get(executable.unsafe_call):
                given = [*lowering._compiler_options_kvs, *(compiler_options or {}).items()]
                compilation = _Compilation(lowering, compile_options(given))
                self._compilations[executable.unsafe_call] = compilation
        return executable

    def _fast_call(self, original: Any, executable: Any, params: Any) -> Any:
        """A function that was compiled ahead of time has a fast path of its own."""
        fast, is_watched = original(executable, params), True

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_watched
            if not is_watched:
                return fast(*args, **kwargs)
            result = stages.Compiled.call(params, *args, **kwargs)[0]
            is_watched = self._wants_more()
            return result

        return fast and call

    def _execute(self, original: Any, call: Any, *args: Any) -> Any:
        self._thread.wants_more, tally, arguments = False, None, None
        if compilation := self._compilations.get(call):
            with self._reporting(call.name), self._lock:
                tally = compilation.tally = compilation.tally or self._tally(compilation)
                tally.calls += 1
                tally.is_closed |= tally.calls > max(tally.most_calls, self.calls)
                number, self._thread.wants_more = tally.calls, not tally.is_closed
                may_be_wanted = self._is_due(tally, number) or tally.bytes_per_call <= _SMALL_BYTES
                if may_be_wanted and not tally.is_closed and self._has_room(tally):
                    kept = [x for n, x in enumerate(args) if n in call.kept_var_idx]
                    kept += call.mut.in_mut if call.mut else []
                    with jax.transfer_guard("allow"):  # This comes first, since a call may donate.
                        arguments = number, kept, host_copies(call.in_handler(kept))[0]
        elif call not in self._compilations:
            self._report_unknown(call)
        results = original(call, *args)
        if tally and arguments:
            number, kept, arrays = arguments
            with self._reporting(call.name):
                written = [kept[n] for n in call.mut.out_mut if n is not None] if call.mut else []
                self._record(tally, number, arrays, host_copies([*results, *written]))
        return results

    def _report_unknown(self, call: Any) -> None:
        self._compilations[call] = None
        if call.out_handler.handlers:
            with suppress(OSError):
                self._log(
                    "problem", key="", name=call.name, reason=_NOT_COMPILED_HERE, **_context()
                )

    def _tally(self, compilation: _Compilation) -> _Tally:
        lowering, facts = compilation.lowering, compilation.lowering.compile_args
        client, options = facts["backend"], compilation.options
        # Without locations, the same function is the same program wherever it is called from.
        text = lowering.stablehlo().operation.get_asm(enable_debug_info=False)
        key = hashlib.sha256(f"{text}{options}{client.platform}".encode()).hexdigest()[:20]
        compilation.lowering = None
        if key in self._tallies:
            return self._tallies[key]
        avals = [*facts["global_in_avals"], *facts["global_out_avals"]]
        size = sum(x.size * x.dtype.itemsize for x in avals if hasattr(x, "dtype"))
        source = facts["all_args_info"].debug_info.func_src_info
        most = _WATCHED_CALLS_OF_AN_OP if _JAX in source else _WATCHED_CALLS
        tally = self._tallies[key] = compilation.tally = _Tally(key, size, most, is_closed=True)
        setting = {
            "options": options,
            "platform": client.platform,
            "profile": profile_name(client.platform),
            "device": describe(client.local_devices()[0]),
            "python": sys.executable,
            "flags": os.environ.get("XLA_FLAGS", ""),
        }
        self._log("program", key=key, name=lowering._name, **setting, **_context())
        with self._reporting(lowering._name, key):
            if not lowering._device_list.is_fully_addressable:
                raise NotImplementedError("its arrays are spread over several processes")
            path = self.spool / f"{key}.hlo"
            is_stored = path.exists() or self._write(path, [_hlo_text(lowering).encode()], 1)
            tally.is_closed = False
            if not is_stored:
                self._close_for_lack_of_room(tally)
        return tally

    def _is_due(self, tally: _Tally, number: int) -> bool:
        return len(tally.digests) < self.calls or number.bit_count() == 1

    def _share(self, tally: _Tally) -> float:
        """The share of the disk budget that may be in use after this program's next call.

        Later calls leave half of it to the first calls of programs that are still to come.
        """
        if not tally.digests:
            return 1
        return 0.5 if len(tally.digests) * tally.bytes_per_call < self.max_bytes / 8 else 0

    def _has_room(self, tally: _Tally) -> bool:
        ledger = self.spool / "ledger"
        used = ledger.stat().st_size * _BLOCK_BYTES
        if used + tally.bytes_per_call > self.max_bytes * self._share(tally):
            self._close_for_lack_of_room(tally)
        return not tally.is_closed

    def _close_for_lack_of_room(self, tally: _Tally) -> None:
        tally.is_closed = True
        if not tally.digests:
            reason = (
                f"a call takes {tally.bytes_per_call:,} bytes, which did not fit in what was left "
                f"of the {self.max_bytes:,.0f} that are allowed on disk; allow more"
            )
            self._log("problem", key=tally.key, name="", reason=reason, **_context())

    def _record(self, tally: _Tally, number: int, args: list[Any], copies: list[list[Any]]) -> None:
        with self._lock:
            is_first_nan = not tally.has_non_finite and _has_non_finite([*args, *copies[0]])
            if not (is_first_nan or self._is_due(tally, number)):
                return
            chunks, digest = (
                [_raw(x) for arrays in (args, *copies) for x in arrays],
                hashlib.sha256(),
            )
            for chunk in chunks:
                digest.update(chunk)
            if digest.digest() in tally.digests:
                return
            name = f"{tally.key}.{os.getpid()}.{number}.bin"
            if self._write(self.spool / name, chunks, self._share(tally)):
                tally.digests.add(digest.digest())
                tally.has_non_finite |= is_first_nan
                self._log("call", key=tally.key, file=name, number=number, **_context())
            else:
                self._close_for_lack_of_room(tally)

    def _write(self, path: Path, chunks: Sequence[Any], share: float) -> bool:
        """The ledger has a byte for each block in use, so the job's processes share one budget."""
        blocks = 1 + sum(map(len, chunks)) // _BLOCK_BYTES
        most = self.max_bytes * share / _BLOCK_BYTES
        with open(self.spool / "ledger", "ab", buffering=0) as ledger:
            if ledger.tell() + blocks > most or (
                ledger.write(bytes(blocks)) and ledger.tell() > most
            ):
                return False
        partial = path.with_name(f"partial.{os.getpid()}")
        with open(partial, "wb") as file:
            file.writelines(chunks)
        partial.replace(path)
        return True

    def _log(self, event: str, **facts: Any) -> None:
        with open(self.spool / f"{os.getpid()}.jsonl", "a", encoding="utf-8") as file:
            file.write(json.dumps({"event": event, **facts}, default=str) + "\n")

    @contextmanager
    def _reporting(self, name: str, key: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with suppress(OSError):
                reason = f"{type(error).__name__}: {error}"[:500]
                self._log("problem", key=key, name=name, reason=reason, **_context())
