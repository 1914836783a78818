"""Where each opcode is implemented. `python tools/coverage_table.py` rewrites docs/opcodes.md."""

from pathlib import Path

from hlocheck.difftest.bounds.interpreter import BOUNDS
from hlocheck.difftest.generate.draft import GENERATORS
from hlocheck.difftest.generate.recipe import NOT_GENERATED
from hlocheck.gpu.passes import lowerings
from hlocheck.ir.ops import RULES
from hlocheck.ref.interpreter import EVALUATORS

DOC = Path(__file__).parents[1] / "docs/opcodes.md"
MISSING = "**missing**"


def rows():
    lowered = lowerings()
    for opcode, rule in sorted(RULES.items(), key=lambda item: (item[1].family, item[0])):
        bound_by_caller = opcode == "parameter"
        generated = f"no: {NOT_GENERATED[opcode]}" if opcode in NOT_GENERATED else MISSING
        yield [
            f"`{opcode}`",
            rule.family,
            "yes" if opcode in EVALUATORS or bound_by_caller else MISSING,
            lowered.get(opcode, MISSING),
            "yes" if opcode in GENERATORS else generated,
            "yes" if opcode in BOUNDS or bound_by_caller else MISSING,
        ]


def document():
    table = [["Opcode", "Family", "`ref`", "`gpu`", "Generated", "Bounds"], ["---"] * 6, *rows()]
    head = (
        "# Opcodes\n\n`tools/coverage_table.py` makes this "
        "table from the code's own registries.\n\n"
    )
    return head + "".join(f"| {' | '.join(row)} |\n" for row in table)


if __name__ == "__main__":
    DOC.write_text(document(), encoding="utf-8")
