"""`python serve.py MODULE [FOLDER…]` answers calls to a module's functions, on standard streams.

It imports nothing of hlocheck, so it runs under any Python. Importing a compiler takes a second,
and compilers abort often under a fuzzer. So on Linux a child does the work, and this process
reports its death and forks another. If its owner goes away, it removes their temporary files and
kills them all.
"""

import contextlib
import ctypes
import importlib
import json
import mmap
import os
import select
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

_PR_SET_PDEATHSIG = 1


def _serve(wire: Any, runner: Any, requests: IO[bytes], replies: IO[bytes], busy: Any) -> None:
    lock = threading.Lock()

    def ask(*question: Any) -> Any:
        with lock:
            wire.send(replies, {"question": question})
            return wire.receive(requests)[0]

    runner.ask = ask
    while True:
        try:
            name, arguments = wire.receive(requests)
        except EOFError:
            return
        busy[0] = True
        try:
            reply = {"result": getattr(runner, name)(**arguments)}
        except NotImplementedError as error:
            reply = {"refused": str(error)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        busy[0] = False
        wire.send(replies, reply)
        del arguments, reply


def _say(replies: IO[bytes], **message: object) -> None:
    replies.write(json.dumps(message).encode() + b"\n")
    replies.flush()


def _fork(serve: Callable[[], None], requests: IO[bytes], replies: IO[bytes], busy: Any) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        watched, held = os.pipe()
        if not (child := os.fork()):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            # A compiler may ask for all the memory there is. Then it is the one to be killed.
            with contextlib.suppress(OSError):
                Path("/proc/self/oom_score_adj").write_text("1000")
            serve()
            os._exit(0)
        os.close(held)
        # Asking for no event leaves only hang-ups: of the child, or of hlocheck itself.
        hang_ups = select.poll()
        hang_ups.register(watched, 0)
        hang_ups.register(requests, 0)
        if any(descriptor != watched for descriptor, _ in hang_ups.poll()):
            os.kill(child, signal.SIGKILL)
            shutil.rmtree(tempfile.tempdir or "", ignore_errors=True)
            os.killpg(0, signal.SIGKILL)
        os.close(watched)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if not busy[0]:
            # A corrupt heap can kill the child at any time. If no answer is due, or a message is
            # cut short, the next child's answers would be taken for those of other calls.
            if status < 0:
                signal.raise_signal(-status)
            os._exit(status)
        busy[0] = False
        _say(replies, died=status)


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What the work prints or reads must not touch the messages.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # A process that is killed cannot clean up, so all its temporary files go in one folder.
    tempfile.tempdir = os.environ.pop("HLOCHECK_SCRATCH")
    try:
        wire = importlib.import_module("wire")
        sys.path[:1] = sys.argv[2:]
        runner = importlib.import_module(sys.argv[1])
    except ImportError as error:
        _say(replies, refused=str(error))
        return
    _say(replies, result=None)
    busy = mmap.mmap(-1, 1)
    if sys.platform == "linux":
        _fork(lambda: _serve(wire, runner, requests, replies, busy), requests, replies, busy)
    else:
        _serve(wire, runner, requests, replies, busy)


if __name__ == "__main__":
    main()
