"""The simulator's counters for each kernel of a module, beside the cost model's."""

from collections import Counter
from typing import Any

from ... import gpu, ir
from ...gpu.targets import SECTOR_BYTES
from ..inputs.arguments import make_inputs

_SUMMED = (
    "global_bytes_used global_sectors block_bytes_used block_sectors shared_accesses "
    "bank_conflicts memory_bytes requested_bytes modelled_memory_bytes modelled_requested_bytes "
    "thread_instructions"
).split()


def _with_efficiency(row: dict[str, Any]) -> dict[str, Any]:
    def share(scope: str) -> float:
        touched = row[f"{scope}_sectors"] * SECTOR_BYTES
        return row[f"{scope}_bytes_used"] / touched if touched else 1.0

    return row | {"sector_efficiency": share("global"), "block_sector_efficiency": share("block")}


def count(module: ir.Module, options: dict[str, Any]) -> dict[str, Any]:
    """Totals over a run, and the same for each of its `kernels`. The bytes that are compared are
    those of kernels that the cost model covers."""
    program, launches = gpu.compile(module, gpu.Simulator(), **options), []
    program.run(*make_inputs(module, devices=1)[0], profile=launches)
    planned = {kernel["kernel"]: kernel for kernel in program.kernels()}
    kernels, totals = [], Counter[str]()
    for launch in launches:
        row = planned.get(launch["kernel"], {}) | launch
        if "modelled_memory_bytes" in row:
            row["memory_bytes"] = row["distinct_global_bytes"]
            row["requested_bytes"] = row["global_bytes_read"] + row["global_bytes_written"]
        figures = {name: row.get(name, 0) for name in _SUMMED}
        totals.update(figures)
        kernels.append(
            _with_efficiency({"kernel": row["kernel"], "scheme": row.get("scheme", ""), **figures})
        )
    return _with_efficiency({name: totals[name] for name in _SUMMED}) | {"kernels": kernels}
