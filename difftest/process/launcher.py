"""Starts a program inside a supervised process, so that both are in one process group."""

import subprocess


def launch(words: list[str], folder: str, environment: dict[str, str]) -> int | str:
    """Return the program's exit status, or the reason why it cannot start."""
    try:
        return subprocess.call(words, cwd=folder, env=environment)
    except OSError as error:
        return str(error.strerror)
