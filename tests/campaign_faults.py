"""Faults for a campaign's workers to plant in the ref backend, which is quick to run."""

import os
import signal
import subprocess
import sys
import time

from hlocheck.difftest import trials
from hlocheck.difftest.backends import ReferenceBackend
from hlocheck.ir import ExecutionError, UnsupportedError
from hlocheck.ir.rewrite import rewrite_module

_run = ReferenceBackend.run


def _plant(change):
    def run(self, module, device_args):
        # A finding's expected values come from a backend that no one has named.
        is_under_test = sys._getframe(1).f_code.co_name != "_as_case"
        return _run(self, change(module) if is_under_test else module, device_args)

    ReferenceBackend.run = run


def _upon(opcode, action):
    def change(module):
        for op in module.entry.walk():
            if op.opcode == opcode:
                action(op)
        return module

    _plant(change)


def two_wrong_ops():
    def swap(b, op):
        other = {"subtract": "add", "maximum": "minimum"}.get(op.opcode)
        return b.op(other, *op.operands) if other and op.shape.dims else None

    _plant(lambda module: rewrite_module(module, swap))


def complaints():
    def complain(op):
        if op.shape.type.is_float:
            raise ExecutionError(f"no register for %{op.name} of {op.shape}")
        raise UnsupportedError(f"%{op.name}: cannot subtract {op.shape.size} integers")

    _upon("subtract", complain)


def abort():
    _upon("subtract", lambda _: os.kill(os.getpid(), signal.SIGKILL))


def hang():
    _upon("subtract", lambda _: time.sleep(600))


def broken_generator():
    draw_candidate = trials.draw_candidate

    def broken(settings, number, *rest):
        return 1 // 0 if number == 3 else draw_candidate(settings, number, *rest)

    trials.draw_candidate = broken


def start_a_child():
    return os.getpid(), subprocess.Popen(["sleep", "600"]).pid
