"""Writing a file loses nothing, and reading text does not depend on how it was saved."""

import errno
import os
import subprocess
import sys

import pytest

from hlocheck.ir import InputError
from hlocheck.ir.outputs import protect_input, protecting_inputs, write_output
from hlocheck.ir.readers.contents import read_text


def test_a_link_is_followed_and_the_mode_is_kept(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to("real")
    write_output(link, "new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (
        True,
        "new",
        0o640,
    )


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_output(pipe, b"data")
    assert (os.read(reader, 9), pipe.is_fifo()) == (b"data", True)
    os.close(reader)


def test_redirected_standard_output_keeps_what_else_is_printed(tmp_path):
    code = "from hlocheck.ir.outputs import *; print(1); write_output('/dev/stdout', '2'); print(3)"
    with (tmp_path / "log").open("w") as log:
        subprocess.run([sys.executable, "-c", code], stdout=log, check=True)
    assert (tmp_path / "log").read_text() == "1\n23\n"


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (file := tmp_path / "f").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space"):
        write_output(file, "new")
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "old")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_protected_under_any_name(tmp_path, link):
    (file := tmp_path / "f").write_text("old")
    link(file, tmp_path / "other")
    with protecting_inputs(), pytest.raises(InputError, match="is an input"):
        protect_input(file)
        write_output(tmp_path / "other", "new")
    assert file.read_text() == "old"


@pytest.mark.parametrize(
    "encoding", "utf-8 utf-8-sig cp1252 utf-16 utf-16-le utf-16-be utf-32".split()
)
@pytest.mark.parametrize(
    "text",
    ["", "dot\r\n", "opcodes/add\r\n", "d # é\n", "crash-02ddb7acc3 # Müller’s\n", "“a” # x\n"],
)
def test_short_files_are_read_as_they_were_written(tmp_path, text, encoding):
    (tmp_path / "f").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "f") == text


@pytest.mark.parametrize(
    "text", ["a → b ✓\n", "\u200bx\u00a0= 1", "\x1b[31mé\x1b[0m", "x" * 300_000 + "é"], ids=range(4)
)
def test_utf8_is_never_taken_for_another_encoding(tmp_path, text):
    (tmp_path / "f").write_text(text, "utf-8")
    assert read_text(tmp_path / "f") == text
