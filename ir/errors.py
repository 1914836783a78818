"""The exceptions that hlocheck raises, and the source locations that they carry."""

from typing import Any, NamedTuple

_LONGEST_MESSAGE = 2000


class Location(NamedTuple):
    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class HloError(Exception):
    """Base class of every error about a module or its inputs."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message, location)
        self.message = message
        self.location = location

    @property
    def file(self) -> str | None:
        return self.location.file if self.location else None

    @property
    def line(self) -> int | None:
        return self.location.line if self.location else None

    @property
    def column(self) -> int | None:
        return self.location.column if self.location else None

    def __str__(self) -> str:
        return f"{self.location}: {self.message}" if self.location else self.message


class _TextError(HloError):
    """An error whose message quotes the module, in which a word or a shape may have any length."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[: _LONGEST_MESSAGE // 2]} … {message[-_LONGEST_MESSAGE // 2 :]}"
        super().__init__(message, location)


class ParseError(_TextError):
    """The text is not HLO."""


class VerifyError(_TextError):
    """The module breaks a shape or attribute rule."""


class InputError(HloError):
    """The arguments do not fit the module, or a file cannot be read."""


class SymbolicShapeError(InputError):
    """The module has sizes that only its arguments can fix."""

    signature: Any = None
    """A module with the same parameters, in which those sizes are `?`."""


class UnsupportedError(HloError):
    """The module is valid, but this executor cannot run it."""


class ExecutionError(HloError):
    """A run went wrong: a kernel faulted, devices deadlocked, or memory ran out."""

    failure = "crash"
    """What a verdict calls it: `crash`, `hang`, or a check of the simulator, such as `race`."""
    signal = ""
    """What ended the process, if it died: `SIGSEGV`, say, or `exit status 1`."""


class LimitError(ExecutionError):
    """The work is past one of the limits, and the message says how to raise it.

    This says nothing against an executor, and trying again will not help.
    """

    limit = ""
    """The limit's name in `ir.limits`, such as `max_loop_trips`."""
    loop, trips = "", 0
    """The name of the loop that was stopped, if one was, and the trips that it had made."""
