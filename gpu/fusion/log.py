"""What fusion did, and why."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...ir import Instruction
from ..analysis.tiling import FusionRegion

_AT_ONCE = "it adds no traffic there, so the first sweep took it"


@dataclass
class FusionLog:
    explains: bool = False
    passes: set[str] = field(default_factory=set)
    """The kinds of fusion that changed something."""
    edges: list[dict[str, Any]] = field(default_factory=list)
    _reasons: dict[tuple[Instruction, Instruction], str] = field(default_factory=dict)

    def note_merge(
        self, old: Sequence[FusionRegion], new: Sequence[FusionRegion], reason: str
    ) -> None:
        if self.explains:
            inside = {op for region in new for op in region.members}
            for region in old:
                for op in region.members:
                    joined = (x for x in op.operands if x in inside and x not in region.inside)
                    self._reasons |= {(x, op): reason for x in joined}

    def note_edge(
        self, producer: Instruction, consumer: Instruction, why_apart: str | None
    ) -> None:
        self.edges.append(
            {
                "producer": producer.name,
                "consumer": consumer.name,
                "fused": why_apart is None,
                "reason": why_apart or self._reasons.get((producer, consumer), _AT_ONCE),
            }
        )
