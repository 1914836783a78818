# pyright: reportMissingImports=false
"""Lets code that asks for a CUDA device run on CPU tensors.

Only the user's code is told that there is a GPU. PyTorch itself and hlocheck get the true answers.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import FrameType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._library.custom_ops import OPDEFS
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils.weak import WeakIdKeyDictionary

from ..backends.xla_gpu.targets import Card
from .records import Fault, Simulation
from .tensors import TensorLedger
from .wording import calling_line

CUDA = torch.device("cuda", 0)
_EMPTY = frozenset(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided".split()
)
_READ_IT_ALL = frozenset(
    """sum mean std var max min amax amin norm all any equal allclose isclose sub __sub__ __rsub__
    eq __eq__ ne __ne__ item tolist __bool__ __float__ __int__ __repr__ __format__
    argmax argmin""".split()
)
"""Most other ops may carry padding along, to be cut off later."""
_KEEP_GAPS = frozenset(
    """clone contiguous reshape flatten type type_as float double half bfloat16 int long bool
    abs nan_to_num""".split()
)
"""Each element of the result is unwritten if that of the first argument is."""
_ONLY_TELL = frozenset("size stride dim numel element_size is_contiguous __len__".split())


def _is_users(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in ("torch", "hlocheck")


def _is_cuda(device: Any) -> bool:
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return isinstance(device, torch.device) and device.type == "cuda"


def _dense(values: Any) -> list[Any]:
    """The plain CPU tensors among some values, and in the lists among them."""
    flat = (x for item in values for x in (item if isinstance(item, list | tuple) else [item]))
    return [
        x
        for x in flat
        if type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.is_cpu
        and x.layout == torch.strided
        and not torch._C._functorch.is_functorch_wrapped_tensor(x)
    ]


def _is_custom_op(function: Any) -> bool:
    is_op = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return is_op and not str(function).startswith(("aten.", "prims.", "profiler."))


@contextmanager
def _cuda_kernel_on_cpu(op: Any) -> Iterator[None]:
    """Give CPU tensors to the Python function that a `custom_op` has registered for CUDA."""
    name = "::".join(str(op).split(".")[:2])
    kernels = OPDEFS[name]._backend_fns if name in OPDEFS else {}
    with ExitStack() as stack:
        if "cuda" in kernels:
            if "cpu" not in kernels:
                library = torch.library._scoped_library(name.partition(":")[0], "FRAGMENT")
                stack.enter_context(library).impl(name, kernels["cuda"], "CPU")
            stack.enter_context(mock.patch.dict(kernels, cpu=kernels["cuda"]))
        yield


class CudaOnCpu(TorchFunctionMode):
    def __init__(self, simulation: Simulation, ledger: TensorLedger) -> None:
        super().__init__()
        self._simulation, self._ledger = simulation, ledger
        self._readers = _READ_IT_ALL
        self.is_covered = False
        """Whether an inner simulation has taken its place."""
        self._on_device: Any = WeakIdKeyDictionary()
        """A move to or from the device must copy, so each storage's side is followed."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if self.is_covered:
            return function(*args, **kwargs or {})
        name = "" if _is_custom_op(function) else getattr(function, "__name__", "")
        kwargs = dict(kwargs or {})
        if name == "__get__":
            value, attribute = function(*args), getattr(function.__self__, "__name__", "")
            is_asked = attribute in ("is_cuda", "device") and _is_users(sys._getframe(1))
            if is_asked and args[0].is_cpu:
                return attribute == "is_cuda" or CUDA
            return value
        if name in _ONLY_TELL or function is torch.device or name == "_parse_to":
            return function(*args, **kwargs)
        if name == "pin_memory":
            return args[0]
        if name == "get_device" and _is_users(sys._getframe(1)):
            return 0
        if name in ("cuda", "cpu", "to") and _dense(args[:1]):
            return self._moved(name, args, kwargs)
        device = kwargs.get("device")
        if wants_device := _is_cuda(device) or isinstance(device, int):
            kwargs["device"] = "cpu"
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        with torch._C.DisableTorchFunction():
            given = _dense(args)
            for tensor in given if name in self._readers else ():
                self.require_written(tensor, f"`{name}`" if name != "numpy" else "the comparison")
            wants_device |= device is None and any(map(self._is_on_device, given))
        result = self._call(function, args, kwargs)
        with torch._C.DisableTorchFunction():
            for tensor in given if name == "data_ptr" else ():
                self._ledger.exposed[tensor.untyped_storage()] = True
            for tensor in _dense([result]):
                if name in _EMPTY and kwargs.get("out") is None:
                    self._ledger.mark_empty(tensor)
                if name in _KEEP_GAPS and _dense(args[:1]) and kwargs.get("out") is None:
                    self._ledger.carry_gaps(args[0], tensor)
                if wants_device:
                    self._on_device[tensor.untyped_storage()] = True
        return result

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if not _is_custom_op(function):
            return function(*args, **kwargs)
        with _cuda_kernel_on_cpu(function):
            if not hasattr(torch.overrides, "redispatch_function"):  # An older PyTorch.
                return function(*args, **kwargs)
            with (
                self
            ):  # The op's body is the user's code, and a mode is off inside what it handles.
                return torch.overrides.redispatch_function(function, (), args, kwargs)

    def reading_results(self) -> Any:
        """Within this context, a tensor that goes to NumPy must be wholly written."""
        return mock.patch.object(self, "_readers", _READ_IT_ALL | {"numpy"})

    def _is_on_device(self, tensor: Any) -> bool:
        return tensor.untyped_storage() in self._on_device

    def _moved(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        tensor = result = args[0]
        was_there, goes_there = self._is_on_device(tensor), name == "cuda"
        if name == "to":
            device = kwargs.get("device", args[1] if args[1:] else None)
            if isinstance(device, str | torch.device | int):
                if goes_there := _is_cuda(device) or isinstance(device, int):
                    if "device" in kwargs:
                        kwargs["device"] = "cpu"
                    else:
                        args = tensor, "cpu", *args[2:]
            else:
                goes_there = self._is_on_device(device) if _dense([device]) else was_there
            result = torch.Tensor.to(*args, **kwargs)
        if result is tensor and goes_there != was_there:
            result = self._ledger.copy(tensor)
        if _dense([result]):
            self._ledger.carry_gaps(tensor, result)
        if goes_there:
            self._on_device[result.untyped_storage()] = True
        return result

    def require_written(self, tensor: Any, reader: str) -> None:
        __tracebackhide__ = True
        if gaps := self._ledger.gaps(tensor):
            missing, kernel, name = gaps
            first = [int(n) for n in np.unravel_index(missing.argmax(), missing.shape)]
            place = calling_line()
            message = (
                f"uninitialised: {kernel} has left {missing.sum():,} of the {missing.size:,} "
                f"elements of {name} unwritten, and {reader} reads them, at {place}\n"
                f"  the first is {first}, in the shape {list(missing.shape)}\n"
                "  check that the grid and the mask of the store cover the whole tensor"
            )
            self._simulation.report(Fault("uninitialised", kernel, place, message))


class _Idle(nullcontext):
    """A stream, an event or a choice of device. Launches run at once, and take no known time."""

    cuda_stream, device = 0, CUDA

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def elapsed_time(self, _: Any) -> float:
        return math.nan

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    synchronize = record = wait = wait_stream = wait_event = _nothing


def _cuda_functions(name: str, card: Card) -> dict[str, Any]:
    properties = SimpleNamespace(
        name=f"NVIDIA {name} (simulated)",
        major=card.capability[0],
        minor=card.capability[1],
        multi_processor_count=card.multiprocessors,
        max_threads_per_multi_processor=card.threads,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=card.shared_kib - 1 << 10,
        shared_memory_per_multiprocessor=card.shared_kib << 10,
        total_memory=card.memory_gib << 30,
        L2_cache_size=int(card.l2_mib * 2**20),
        warp_size=32,
    )
    return {
        **dict.fromkeys(["is_available", "is_bf16_supported"], True),
        **dict.fromkeys(["synchronize", "set_device", "reset_peak_memory_stats"]),
        "mem_get_info": (properties.total_memory,) * 2,
        **dict.fromkeys(["current_stream", "default_stream", "stream"], _Idle()),
        **dict.fromkeys(["current_device", "memory_allocated", "max_memory_allocated"], 0),
        "device_count": 1,
        "get_device_capability": card.capability,
        "get_device_name": properties.name,
        "get_device_properties": properties,
    }


def _answering(real: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer if _is_users(sys._getframe(1)) else real(*args, **kwargs)


class _GeneratorKind(type):
    real = torch.Generator

    def __call__(cls, device: Any = "cpu") -> Any:
        return cls.real("cpu" if _is_cuda(device) else device)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.real)


@contextmanager
def standing_in(mode: CudaOnCpu, name: str, card: Card) -> Iterator[None]:
    run_backward, compile_, start_context = (
        torch.autograd._engine_run_backward,
        torch.compile,
        DeviceContext.__init__,
    )

    def backward(*args: Any, **kwargs: Any) -> Any:
        with mode:  # A mode is off inside the call that it handles, and `backward` is such a call.
            return run_backward(*args, **kwargs)

    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        return compile_(*args, **kwargs)

    def on_cpu(context: Any, device: Any) -> None:
        start_context(context, "cpu" if _is_cuda(device) else device)

    answers = _cuda_functions(name, card)
    patches = {
        torch.cuda: {key: _answering(getattr(torch.cuda, key), x) for key, x in answers.items()}
        | dict.fromkeys(["Stream", "Event", "device"], _Idle),
        torch.cuda.nvtx: dict.fromkeys(["range_push", "range_pop", "mark"], lambda *_: 0),
        torch.Tensor: {"record_stream": lambda *_: None},
        torch.autograd: {"_engine_run_backward": backward},
        torch: {"compile": uncompiled, "Generator": _GeneratorKind("Generator", (), {})},
        DeviceContext: {"__init__": on_cpu},
    }
    with ExitStack() as stack:
        for owner, values in patches.items():
            stack.enter_context(mock.patch.multiple(owner, **values))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        with mode:
            yield
