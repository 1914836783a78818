"""How small Hypothesis's shrinker alone makes a module that contains a given opcode.

    python benchmarks/shrinking.py [--seed S] [--seconds CPU_SECONDS] [OPCODE...]

Each opcode starts from the first module of `difftest.modules(rare=0.5)` that has it.
The opcodes come in a shuffled order, so a run that is cut short is a fair sample.
"""

import argparse
import itertools
import random
import time

from hypothesis import settings
from hypothesis.internal.conjecture.data import Status
from hypothesis.internal.conjecture.engine import ConjectureRunner
from hypothesis.internal.escalation import InterestingOrigin

from hlocheck import difftest
from hlocheck.difftest.generate.choices import SeededChoices
from hlocheck.difftest.generate.draft import GENERATORS
from hlocheck.difftest.generate.engine import seeded_data
from hlocheck.difftest.generate.recipe import draw_module
from hlocheck.difftest.generate.swarm import COLLECTIVES, Scope
from hlocheck.difftest.process.workers import keep_freed_memory

_WITH_COMPUTATIONS = """all-reduce all-reduce-start all-reduce-done async-done async-start
async-update call conditional fusion map reduce reduce-scatter reduce-window scan scatter
select-and-scatter sort while""".split()
_RARE = 0.5


def shrunk(opcode, devices, seed):
    strategy = difftest.modules(devices=devices, rare=_RARE)
    origin = InterestingOrigin.from_exception(AssertionError())

    def test(data):
        if any(op.opcode == opcode for op in data.draw(strategy).module.entry.walk()):
            data.mark_interesting(origin)

    (start := seeded_data(seed)).draw(strategy)
    runner = ConjectureRunner(test, settings=settings(database=None), random=random.Random(0))
    first = runner.cached_test_function(start.choices)
    last = runner.shrink(first, lambda result: result.status is Status.INTERESTING)
    return runner.new_conjecture_data(last.choices).draw(strategy).module, runner.call_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("opcodes", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=float("inf"))
    args = parser.parse_args()
    keep_freed_memory()
    opcodes = args.opcodes or sorted(set(GENERATORS) - set(_WITH_COMPUTATIONS))
    random.Random(args.seed).shuffle(opcodes)
    seeds = {devices: itertools.count(args.seed << 32) for devices in (1, 2)}
    starts, small = {}, []
    for opcode in itertools.takewhile(lambda _: time.process_time() < args.seconds, opcodes):
        devices = 1 + (opcode in COLLECTIVES)
        while (opcode, devices) not in starts:
            seed = next(seeds[devices])
            made = draw_module(SeededChoices(seed), Scope(devices, rare=_RARE))
            for op in made.module.entry.walk():
                starts.setdefault((op.opcode, devices), seed)
        module, calls = shrunk(opcode, devices, starts[opcode, devices])
        ops = list(module.entry.walk())
        count = sum(op.opcode not in ("parameter", "constant") for op in ops)
        size = max(leaf.size for op in ops for leaf in op.shape.leaves())
        small.append(count <= 3 and size <= 4)
        print(f"{opcode}: {count} instructions, {size} elements, {calls} calls", flush=True)
    print(f"{sum(small)} of {len(small)} end at 3 instructions and 4 elements, or fewer")


if __name__ == "__main__":
    main()
