"""Records how a backend fails on the bundled cases, so that campaigns know those faults.

    python tools/known_faults.py xla xla reports field
    python tools/known_faults.py "xla python=/path/to/other/venv" xla reports field
    python tools/known_faults.py xla-gpu xla-gpu xla

It adds the missing rows to difftest/findings/known.json, and drops those of cases that are gone.
Delete a row to have it measured again.
"""

import json
import sys

from xla_gpu_cases import OPTIONS

from hlocheck import corpus
from hlocheck.corpus.runner import BUNDLED
from hlocheck.difftest.backends import get_backend
from hlocheck.difftest.backends.options import parse_backend
from hlocheck.difftest.blame.hiding import guilty_passes
from hlocheck.difftest.evidence.policy import QUICK
from hlocheck.difftest.findings.known import TABLE
from hlocheck.difftest.findings.signatures import complaint_in
from hlocheck.difftest.judging import judge
from hlocheck.difftest.reducer.predicates import reduce_failure
from hlocheck.difftest.transform.runs import Run

REDUCE_SECONDS = 60


def facts(name, path, backend, options):
    """Returns what a case's row says of its verdict, which for a pass is nothing."""
    options = options | (OPTIONS.get(path.stem, {}) if backend == "xla-gpu" else {})
    case, executor = corpus.load_case(path), get_backend(backend, **options)
    run, found = Run(case.module, case.device_args, options), {}
    verdict = judge(run.module, run.device_args, executor, QUICK).verdict
    if not verdict.failure:
        return {} if verdict else {"unjudged": verdict.verdict}
    if not name.startswith((f"{backend}/", "xla/")):  # Those are reduced already.
        run = reduce_failure(run, backend, verdict, REDUCE_SECONDS)
        verdict, found["module"] = (
            judge(run.module, run.device_args, executor, QUICK).verdict,
            str(run.module),
        )
    found |= {"failure": verdict.failure, "wrong_op": verdict.wrong_op, "signal": verdict.signal}
    found["nature"] = verdict.nature
    found["flags"] = sorted(name for name in options if name.startswith("xla_")) or None
    if complaint := complaint_in(backend, verdict.failure, verdict.diagnostic):
        found["complaint"] = complaint
    if verdict.failure == "wrong result":
        found["passes"] = guilty_passes(run, backend)
    return {key: value for key, value in found.items() if value or value == []}


def save(rows):
    lines = ",\n".join(json.dumps(rows[key]) for key in sorted(rows))
    TABLE.write_text(f"[\n{lines}\n]\n", "utf-8")


def main(words, *folders):
    backend, options = parse_backend(words)
    device = get_backend(backend, **options).device
    stored = json.loads(TABLE.read_bytes())
    rows = {(row["backend"], row["case"], row["device"]): row for row in stored}
    cases = corpus.find_cases()
    rows = {key: row for key, row in rows.items() if row["case"] in cases}
    save(rows)
    for name, path in corpus.find_cases(BUNDLED / folder for folder in folders).items():
        if (backend, name, device) in rows:
            continue
        found = facts(name, path, backend, options)
        rows[backend, name, device] = {"backend": backend, "case": name, "device": device} | found
        print(name, found.get("failure") or found.get("unjudged") or "right", flush=True)
        save(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
