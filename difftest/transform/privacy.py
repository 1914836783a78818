"""Cuts the user's source paths down to file names, in whatever may be sent to somebody else."""

import re

from ...ir import Module, parse

_STRING = r'((?:[^"\\\n]|\\.)*)"'
_SOURCE_FILE = re.compile(rf'(\bsource_file="){_STRING}')
_OP_NAME = re.compile(rf'(\bop_name="){_STRING}')
_TABLE = re.compile(r"(?m)^FileNames\s*\n(?:[ \t]*\d.*\n?)*")
_ROW = re.compile(rf'(?m)^([ \t]*\d+ "){_STRING}')
_ABSOLUTE = re.compile(r"""(?<![^\s"'(=\[,])(~?/|[A-Za-z]:\\+)([^\s/\\"':,()]+[/\\]+)+""")


def file_name(path: str) -> str:
    return re.sub(r'.*(/|\\(?!["\']))', "", path)


def _source_paths(module: Module) -> set[str]:
    ops = [op for computation in module.computations for op in computation.instructions]
    metadata = "\n".join(str(op.attr("metadata") or "") for op in ops)
    tables = "".join(_TABLE.findall(module.stack_frames))
    paths = {path for _, path in (*_SOURCE_FILE.findall(metadata), *_ROW.findall(tables))}
    return paths | {op.location.file for op in ops if op.location}


def without_source_paths(text: str, module: Module) -> str:
    """Shorten the paths that the module names, and that of its own file. Code stays valid."""
    for path in sorted(_source_paths(module), key=len, reverse=True):
        text = text.replace(path, file_name(path))
    return text


def without_paths(message: str, module: Module) -> str:
    """Shorten the module's paths and any other absolute one, in text that people read."""
    return _ABSOLUTE.sub("", without_source_paths(message, module))


def with_file_names_only(module: Module) -> Module:
    """Return the module with no folder in its metadata or its table of stack frames."""

    def shortened(found: re.Match[str]) -> str:
        return f'{found[1]}{file_name(found[2])}"'

    before = str(module)
    text = _TABLE.sub(lambda table: _ROW.sub(shortened, table[0]), before)
    text = _SOURCE_FILE.sub(shortened, text)
    text = _OP_NAME.sub(lambda found: _ABSOLUTE.sub("", found[0]), text)
    return module if text == before else parse(text)
