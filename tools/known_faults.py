"""Records how a backend fails on the bundled cases, so that campaigns know those faults.

    python tools/known_faults.py xla xla reports field
    python tools/known_faults.py "xla python=/path/to/other/venv" xla reports field
    python tools/known_faults.py xla-gpu xla-gpu xla

It adds to difftest/findings/known.json. Delete a row there to have it measured again.
"""

import json
import sys
from pathlib import Path

from xla_gpu_cases import OPTIONS

from hlocheck import corpus
from hlocheck.corpus.runner import BUNDLED
from hlocheck.difftest.backends import get_backend
from hlocheck.difftest.backends.options import parse_backend
from hlocheck.difftest.blame.culprit import guilty_passes
from hlocheck.difftest.evidence.policy import QUICK
from hlocheck.difftest.findings.signatures import complaint_in
from hlocheck.difftest.judging import judge
from hlocheck.difftest.reducer.predicates import reduce_failure
from hlocheck.difftest.transform.runs import Run

TABLE = Path(__file__).parents[1] / "difftest/findings/known.json"
REDUCE_SECONDS = 60


def facts(name, path, backend, options):
    """None if the backend neither passes nor fails the case."""
    options = options | (OPTIONS.get(path.stem, {}) if backend == "xla-gpu" else {})
    case, executor = corpus.load_case(path), get_backend(backend, **options)
    run, found = Run(case.module, case.device_args, options), {}
    verdict = judge(run.module, run.device_args, executor, QUICK).verdict
    if not verdict.failure:
        return {} if verdict else None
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


def main(words, *folders):
    backend, options = parse_backend(words)
    device = get_backend(backend, **options).device
    stored = json.loads(TABLE.read_text("utf-8")) if TABLE.exists() else []
    rows = {(row["backend"], row["case"], row["device"]): row for row in stored}
    for name, path in corpus.find_cases(BUNDLED / folder for folder in folders).items():
        if (backend, name, device) in rows:
            continue
        if (found := facts(name, path, backend, options)) is not None:
            rows[backend, name, device] = {
                "backend": backend,
                "case": name,
                "device": device,
            } | found
        print(name, "not judged" if found is None else found.get("failure", "right"), flush=True)
        lines = ",\n".join(json.dumps(rows[key]) for key in sorted(rows))
        TABLE.write_text(f"[\n{lines}\n]\n", "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
