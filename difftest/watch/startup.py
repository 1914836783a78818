"""Starts the recorder in a job's Python, as soon as the job imports JAX.

A copy of this file lies in the spool as `sitecustomize.py`, and the spool is on PYTHONPATH. The
job's Python may lack hlocheck, so this file and the recorder need only JAX and NumPy.
"""

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
import types
from typing import Any

_PACKAGE = "_hlocheck_watch"
"""The name under which a job imports files of hlocheck's `difftest` folder."""


class JaxImportHook:
    def __init__(self, spool: str) -> None:
        self.spool, self.recorder = spool, None

    def start(self) -> None:
        if "jax" in sys.modules:
            self._record()
            sys.modules["jax"].clear_caches()  # What is compiled already would not be seen.
        else:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        if self.recorder:
            self.recorder.uninstall()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "jax":
            return None
        sys.meta_path.remove(self)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:  # A caller may only be asking whether JAX is installed.
            sys.meta_path.insert(0, self)
        if spec and spec.loader:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._record())
        return spec

    def _record(self) -> None:
        try:
            with open(os.path.join(self.spool, "settings.json"), encoding="utf-8") as file:
                settings = json.load(file)
            package = sys.modules.setdefault(_PACKAGE, types.ModuleType(_PACKAGE))
            package.__path__ = [settings.pop("source")]
            recorders = importlib.import_module(f"{_PACKAGE}.watch.recorder")
            self.recorder = recorders.CallRecorder(self.spool, **settings)
            self.recorder.install()
        except Exception as error:  # The job must run whatever happens to the recorder.
            print(f"hlocheck cannot watch this process: {error!r}", file=sys.stderr)
            if os.path.isdir(self.spool):
                with open(os.path.join(self.spool, "blind"), "a", encoding="utf-8") as file:
                    print(f"the recorder did not start in {sys.executable}: {error!r}", file=file)


def _run_next_sitecustomize(spool: str) -> None:
    """This file hides the environment's own, which must still run."""
    later = sys.path[sys.path.index(spool) + 1 :]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    JaxImportHook(os.path.dirname(__file__)).start()
    _run_next_sitecustomize(os.path.dirname(__file__))
