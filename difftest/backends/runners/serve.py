"""`python serve.py RUNNER` answers calls to a runner's functions, over standard input and output.

Importing a compiler takes a second, and compilers abort often under a fuzzer. So where there is
`fork`, a child does the work, and this process reports its death and forks another.
"""

import contextlib
import importlib
import json
import mmap
import os
import select
import signal
import sys
from pathlib import Path
from types import ModuleType
from typing import IO


def _serve(runner: ModuleType, replies: IO[bytes], is_working: mmap.mmap) -> None:
    wire = importlib.import_module("wire")
    while True:
        try:
            name, arguments = wire.receive(sys.stdin.buffer)
        except EOFError:
            return
        is_working[0] = True
        try:
            reply = {"result": getattr(runner, name)(**arguments)}
        except NotImplementedError as error:
            reply = {"refused": str(error)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        is_working[0] = False
        wire.send(replies, reply)


def _say(replies: IO[bytes], **message: object) -> None:
    replies.write(json.dumps(message).encode() + b"\n")
    replies.flush()


def _supervise(runner: ModuleType, replies: IO[bytes], is_working: mmap.mmap) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        watched, held = os.pipe()
        if not (child := os.fork()):
            # A compiler may ask for all the memory there is. Then it is the one to be killed.
            with contextlib.suppress(OSError):
                Path("/proc/self/oom_score_adj").write_text("1000")
            _serve(runner, replies, is_working)
            os._exit(0)
        os.close(held)
        # Asking for no event leaves only hang-ups: of the child, or of hlocheck itself.
        hang_ups = select.poll()
        hang_ups.register(watched, 0)
        hang_ups.register(sys.stdin, 0)
        if any(descriptor != watched for descriptor, _ in hang_ups.poll()):
            os.killpg(0, signal.SIGKILL)
        os.close(watched)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if not is_working[0]:
            # A spoilt heap can kill it at any time. Now no answer is due, or a message is cut
            # short, and the next child's answers would be taken for those of other calls.
            if status < 0:
                signal.raise_signal(-status)
            os._exit(status)
        is_working[0] = False
        _say(replies, died=status)


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a compiler prints must not be taken for a reply.
    try:
        importlib.import_module("wire")
        runner = importlib.import_module(sys.argv[1])
    except ImportError as error:
        _say(replies, refused=str(error))
        return
    _say(replies, result=None)
    (_supervise if sys.platform == "linux" else _serve)(runner, replies, mmap.mmap(-1, 1))


if __name__ == "__main__":
    main()
