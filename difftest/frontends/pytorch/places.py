# pyright: reportMissingImports=false
"""Says which line and which submodule each recorded op comes from."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_modules

_TORCH = os.path.dirname(str(torch.__file__)) + os.sep
_OWN = f"{Path(__file__).parents[2]}{os.sep}"


class OpPlace(NamedTuple):
    name: str
    """The submodule and the op, such as `layers.3.mlp/addmm`."""
    file: str = ""
    line: int = 0


def _rank(file: str) -> int:
    """The user's own code is best, then a library of models, then PyTorch's layers."""
    if file.startswith(_TORCH):
        return 2 if file.startswith(os.path.join(_TORCH, "nn", "modules")) else 3
    return 3 if file.startswith((_OWN, "<frozen")) else int("-packages" in file)


class PlaceFinder:
    def __init__(self, on_module: Callable[[Any], None]) -> None:
        self._on_module = on_module
        self._paths: dict[int, str] = {}
        self._roots: list[Any] = []
        self._running: list[str] = []
        self._forward: dict[int, OpPlace] = {}
        self._outermost: Any = None

    def _enter(self, module: Any, _: Any) -> None:
        if id(module) not in self._paths:
            self._on_module(module)
            prefix = type(module).__name__ if self._roots else ""
            self._roots.append(module)
            for path, inner in module.named_modules(prefix=prefix):
                self._paths.setdefault(id(inner), path)
        self._running.append(self._paths[id(module)])

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    @contextmanager
    def following(self, function: Any, caller: Any) -> Iterator[None]:
        """`caller` is the frame that calls the function. Frames outside it are passed over."""
        self._outermost, owner = caller, getattr(function, "__self__", function)
        if isinstance(owner, torch.nn.Module):
            self._enter(owner, None)
        with (
            torch_modules.register_module_forward_pre_hook(self._enter),
            torch_modules.register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def here(self, op: str) -> OpPlace:
        best, frame = (3, "", 0), sys._getframe()
        node = torch._C._current_autograd_node()
        while frame and frame is not self._outermost and best[0]:
            if node and frame.f_code.co_name == "_engine_run_backward":
                break
            if (rank := _rank(frame.f_code.co_filename)) < best[0]:
                best = rank, frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        if node and (forward := self._forward.get(node._sequence_nr())):
            # A built-in gradient has no line of its own, so it takes that of its forward op.
            place = best[1:] if best[1] else forward[1:]
            return OpPlace(f"{forward.name}/backward/{op}", *place)
        place = OpPlace("/".join(filter(None, [*self._running[-1:], op])), *best[1:])
        self._forward.setdefault(torch._C._autograd._get_sequence_nr() - 1, place)
        return place
