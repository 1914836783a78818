"""Faults for a campaign's workers to plant in the ref backend, which is quick to run."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from hlocheck.difftest.backends import ReferenceBackend
from hlocheck.difftest.campaign import trials
from hlocheck.difftest.findings.records import failure_of, record
from hlocheck.ir import ExecutionError, UnsupportedError
from hlocheck.ir.rewrite import rewrite_module

OPS = ("subtract", "maximum", "add", "multiply", "negate", "abs")
TYPES = ("f32", "s32")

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


def _swap(b, op):
    other = {"subtract": "add", "maximum": "minimum"}.get(op.opcode)
    return b.op(other, *op.operands) if other else None


def two_wrong_ops():
    _plant(lambda module: rewrite_module(module, _swap))


def stall_one_node():
    """One node stops in the middle of a module. The other waits until it has."""

    def change(module):
        stalled = Path(os.environ["STALLED_FILE"])
        if os.environ.get("STALL_HERE"):
            stalled.write_text(str(os.getpid()))
            time.sleep(600)
        eventually(stalled.exists)
        return rewrite_module(module, _swap)

    _plant(change)


def once(failure):
    chances = [failure]

    def run(self, module, device_args):
        if not chances:
            return _run(self, module, device_args)
        if chances.pop() == "crash":
            raise ExecutionError("the machine is busy")
        return [()]

    ReferenceBackend.run = run


def complaints():
    def complain(op):
        if op.shape.type.is_float:
            raise ExecutionError(f"no register for %{op.name} of {op.shape}")
        raise UnsupportedError(f"%{op.name}: cannot subtract {op.shape.size} integers")

    _upon("subtract", complain)


def abort():
    _upon("subtract", lambda _: os.kill(os.getpid(), signal.SIGKILL))


def lasting_error():
    spoiled = []

    def change(module):
        spoiled.extend(op for op in module.entry.walk() if op.opcode == "subtract")
        if spoiled:
            raise ExecutionError("an illegal memory access was encountered")
        return module

    _plant(change)


def hang():
    _upon("subtract", lambda _: time.sleep(600))


def broken_generator():
    draw_candidate = trials.draw_candidate

    def broken(settings, number, *rest):
        return 1 // 0 if number == 3 else draw_candidate(settings, number, *rest)

    trials.draw_candidate = broken


def first_finding(settings, most):
    """Checks unsteered modules one by one in this process, and reduces the first that fails."""
    checked = (trial for n in range(most) for trial in trials.run_trials(settings, [n]))
    trial = next(trial for trial in checked if failure_of(trial.verdict))
    seconds = settings.shrink_seconds
    return record(trial.run, settings.backend, trial.verdict, settings.folder, seconds)


def start_a_child():
    return os.getpid(), subprocess.Popen(["sleep", "600"]).pid


def start_hlocheck(fault, *words, cwd=None, **environment):
    """The command, in a process whose workers plant this fault."""
    script = (
        "import functools, campaign_faults\n"
        "from hlocheck.difftest import campaign, cli\n"
        f"fault = campaign_faults.{fault}\n"
        "campaign.Settings = functools.partial(campaign.Settings, prepare=fault)\n"
        "cli.main()"
    )
    return subprocess.Popen(
        [sys.executable, "-c", script, *words],
        cwd=cwd,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
    )


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return result


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


def children_of(pid):
    table = subprocess.run(["ps", "-A", "-o", "ppid=,pid="], capture_output=True).stdout
    return [int(row[1]) for row in map(bytes.split, table.splitlines()) if int(row[0]) == pid]
