"""Mutates the project's own cases, and reports whatever comes out that is not one of its errors.

`python tools/fuzz_parsers.py {hlo,ref,gpu,ptx} COUNT [SEED]`. `hlo` parses, verifies and reprints.
`ref` and `gpu` go on to run the mutants that verify. `ptx` parses and launches mutated kernels.
"""

import random
import re
import sys
import time
import traceback
from collections import Counter
from functools import cache

from hlocheck import corpus, gpu, ir, ref
from hlocheck.difftest.inputs.arguments import make_inputs
from hlocheck.gpu import sim
from hlocheck.gpu.codegen.nvrtc import CompileError
from hlocheck.gpu.devices.simulator import KernelFault

TOKEN = re.compile(r"\d+|[A-Za-z_][\w\-]*|\s+|.", re.S)
NUMBERS = ["0", "1", "2", "-1", "-7", "65", "2147483648", "9" * 18, "9" * 20, "9" * 5000, "1e999"]
ODDITIES = [*"{}()[]\"'\\,=<?%\0²٣", "/*", "//", "{...}", "()", "{}", "<=", "token[]", "ROOT ", ""]
SLOW_SECONDS = 5
SMALL = {
    "max_array_bytes": 1 << 22,
    "max_devices": 16,
    "max_loop_trips": 200,
    "max_simulated_work": 3e8,
}


def kind(token):
    if re.fullmatch(r"pred|(?:[subfc]|bf)\d+\w*", token):
        return "type"
    return "number" if token[:1].isdigit() else "word" if token[:1].isalpha() else "mark"


class Mutator:
    def __init__(self, texts, seed):
        self.random = random.Random(seed)
        self.texts = [TOKEN.findall(text) for text in texts]
        tokens = sorted({token for text in self.texts for token in text})
        self.by_kind = {k: [t for t in tokens if kind(t) == k] for k in set(map(kind, tokens))}

    def _edit(self, tokens):
        draw = self.random
        at, other = draw.randrange(len(tokens)), draw.randrange(len(tokens))
        wanted = draw.choice(["number", "number", "type", "word"])
        alike = [n for n, token in enumerate(tokens) if kind(token) == wanted] or [at]
        old = tokens[draw.choice(alike)]
        new = draw.choice(NUMBERS if wanted == "number" else self.by_kind[wanted])
        donor = draw.choice(self.texts)
        start = draw.randrange(len(donor))
        match draw.randrange(10):
            case 0:
                return tokens[:at]
            case 1:
                return tokens[:at] + tokens[at + draw.randint(1, 8) :]
            case 2:
                return [*tokens[:at], draw.choice(ODDITIES), *tokens[at + draw.randint(0, 1) :]]
            case 3:
                return tokens[:at] + donor[start : start + draw.randint(1, 12)] + tokens[at:]
            case 4:
                return tokens[:at] + tokens[other : other + draw.randint(1, 30)] + tokens[at:]
            case 5:
                at = draw.choice(alike)
                return [*tokens[:at], draw.choice([new, old]), *tokens[at + 1 :]]
            case 6:  # An attribute goes, or loses its contents.
                text = "".join(tokens)
                found = draw.choice([None, *re.finditer(r", \w+=(\{[^{}]*\}|\w+)", text)])
                kept = found and draw.choice(["", found[0].replace(found[1], "{}")])
                return TOKEN.findall(text.replace(found[0], kept, 1)) if found else tokens
            case _:  # Changing every use keeps many mutants valid.
                return [new if token == old else token for token in tokens]

    def mutant(self):
        tokens = self.random.choice(self.texts)
        for _ in range(self.random.choice([1, 1, 2, 3])):
            tokens = self._edit(tokens) or tokens
        return "".join(tokens)


@cache
def hlo_texts():
    texts = (path.read_text(encoding="utf-8") for path in corpus.find_cases().values())
    return [text for text in texts if len(text) < 5000]


@cache
def ptx_texts():
    cases = corpus.find_cases()
    names = ["models/softmax", "models/sort_argsort", "models/causal_attention"]
    programs = [gpu.compile(ir.load(cases[name]), "simulator") for name in names]
    return list({b.ptx: None for p in programs for b in p._latest.executable.binaries.values()})


def try_hlo(text):
    module = ir.parse(text)
    ir.verify(module)
    try:
        is_stable = str(ir.parse(str(module))) == str(module)
    except ir.HloError as error:
        raise AssertionError(f"what was printed cannot be read: {error}") from None
    assert is_stable, "printing is not stable"
    return module


def try_ref(text):
    module = try_hlo(text)
    with ir.limits(**SMALL):
        args = make_inputs(module)
        ref.run_replicated(module, args) if len(args) > 1 else ref.run(module, *args[0])
    return module, args


def try_gpu(text):
    """After the reference, which refuses the inputs whose result is undefined."""
    module, args = try_ref(text)
    with ir.limits(**SMALL):
        program = gpu.compile(module, "simulator")
        program.run_replicated(args) if len(args) > 1 else program.run(*args[0])


def try_ptx(text):
    module = sim.parse_ptx(text)
    for kernel in [f for f in module.functions.values() if f.is_kernel][-3:]:
        arguments = [sim.Pointer(sim.Allocation(1 << 14), 0, 1 << 14) for _ in kernel.parameters]
        for pointer in arguments:
            pointer.allocation.written[:] = True
        sim.launch(module, kernel.name, 1, 32, arguments, budget=sim.Budget(1e8))


TARGETS = {"hlo": try_hlo, "ref": try_ref, "gpu": try_gpu, "ptx": try_ptx}
OWN_ERRORS = (ir.HloError, sim.PtxError, sim.SanitizerError, sim.BudgetError)


def fuzz(target, count, seed=0):
    """How many mutants had each outcome, and the shortest for each kind of escape."""
    mutator = Mutator(ptx_texts() if target == "ptx" else hlo_texts(), seed)
    outcomes, escapes = Counter(), {}
    for _ in range(count):
        text, started, escape = mutator.mutant(), time.process_time(), None
        try:
            TARGETS[target](text)
            outcomes["accepted"] += 1
        except OWN_ERRORS as error:
            outcomes[type(error).__name__] += 1
            if isinstance(error, ir.ParseError | ir.VerifyError) and error.line is None:
                escape = "no line", str(error)
            if isinstance(error, KernelFault | CompileError):
                escape = str(error)[:60], str(error)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = [frame for frame in frames if "site-packages" not in frame.filename][-1]
            escape = f"{type(error).__name__} at {frame.filename}:{frame.lineno}", str(error)
        if time.process_time() - started > SLOW_SECONDS:
            escape = f"slow {len(escapes)}", ""
        if escape and len(text) < len(escapes.get(escape[0], ("", text + " "))[1]):
            escapes[escape[0]] = escape[1], text
    return outcomes, escapes


if __name__ == "__main__":
    outcomes, escapes = fuzz(sys.argv[1], *map(int, sys.argv[2:]))
    for place, (message, text) in escapes.items():
        print(f"--- {place}: {message[:200]}\n{text}")
    print(dict(outcomes), f"{len(escapes)} kinds of escape")
    sys.exit(bool(escapes))
