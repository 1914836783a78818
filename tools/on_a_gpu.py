"""Everything that needs a card, in stages of under ten minutes. It installs and fetches nothing.

    python tools/on_a_gpu.py OUT [STAGE...]

It needs CuPy, JAX, pytest and hlocheck's own dependencies, but not hlocheck itself. Each stage
leaves its output in OUT, and its status and time in OUT/summary.json. Without names, all run.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HLOCHECK = "-c", "from hlocheck.difftest.cli import main; main()"
GRACE_SECONDS = 20


def stages(out):
    def tests(name, files):
        paths = (f"tests/gpu/{file}" for file in files.split())
        return name, ["-m", "pytest", "-q", f"--junitxml={out / name}.xml", *paths]

    def hlocheck(name, words, *paths):
        return name, [*HLOCHECK, *words.split(), *map(str, paths), "--json"]

    memory_bound = """adam_64m_step bias_gelu_bf16 cross_entropy_f32 layernorm_bf16 softmax_f32
        reduce_columns_f32 reduce_rows_f32 rmsnorm_residual_bf16 transpose_f32 transpose_rows_f32"""
    return dict(
        [
            hlocheck("doctor", "doctor"),
            tests("runtime", "runtime"),
            tests("kernels", "test_gpu.py emit/test_gpu_linalg.py schemes fusion"),
            hlocheck("corpus", "corpus --backend gpu --jobs 4"),
            hlocheck("campaign", "fuzz --seed 1 --time 300 --jobs 4 --out", out / "findings"),
            hlocheck("bench-memory", f"bench {memory_bound}"),
            hlocheck("bench-products", "bench matmul_epilogue_bf16 convolution_bf16"),
            hlocheck("bench-attention", "bench attention_bf16"),
            hlocheck("bench-blocks", "bench gpt2_block_forward gpt2_block_train_step"),
        ]
    )


def run_stage(name, words, out, environment, seconds):
    """Its exit status, or `timeout`. A stage that is interrupted still writes what it has."""
    with open(out / f"{name}.out", "w") as output, open(out / f"{name}.err", "w") as errors:
        streams = {"stdout": output, "stderr": errors, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen(
            [sys.executable, *words], cwd=ROOT, env=environment, start_new_session=True, **streams
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return "timeout"
    finally:
        for number in (signal.SIGINT, signal.SIGKILL):
            try:
                if process.poll() is None:
                    os.killpg(process.pid, number)
                    process.wait(GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                continue


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(stages(Path())))
    parser.add_argument("--seconds", type=float, default=540, help="for each stage")
    parser.add_argument("--device", choices=["cuda", "simulator"], default="cuda")
    given = parser.parse_args(arguments)
    out, known = given.out.resolve(), stages(given.out.resolve())
    for name in set(given.stages) - known.keys():
        parser.error(f"there is no stage {name!r}; there are {', '.join(known)}")
    out.mkdir(parents=True, exist_ok=True)
    file = out / "summary.json"
    summary = json.loads(file.read_text()) if file.exists() else {}
    with tempfile.TemporaryDirectory() as packages:
        Path(packages, "hlocheck").symlink_to(ROOT)
        search = os.pathsep.join(filter(None, [packages, os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"HLOCHECK_DEVICE": given.device, "PYTHONPATH": search}
        for name in given.stages or known:
            start = time.monotonic()
            status = run_stage(name, known[name], out, environment, given.seconds)
            summary[name] = {"status": status, "seconds": round(time.monotonic() - start)}
            file.write_text(json.dumps(summary, indent=2))
            print(f"{name:<16} {status or 'passed':<8} {summary[name]['seconds']} s", flush=True)
    return int(any(summary[name]["status"] for name in given.stages or known))


if __name__ == "__main__":
    sys.exit(main())
