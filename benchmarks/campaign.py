"""How a campaign scales with its workers, and whether its memory stays flat.

python benchmarks/campaign.py scaling [--modules N]    needs two idle cores
python benchmarks/campaign.py memory [--seconds S] [-- FUZZ OPTIONS]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hlocheck.difftest.campaign import Settings, run_campaign


def rate(jobs, modules, backend):
    """Modules a second once a worker is up, and the share of a core that the coordinator took."""
    ready = []

    def watch(report):
        if report.state.device and not ready:
            ready.append(report.seconds)

    with tempfile.TemporaryDirectory() as folder:
        cpu = time.process_time()
        settings = Settings(backend, seed=1, folder=Path(folder))
        report = run_campaign(settings, modules, None, jobs, watch)
    share = (time.process_time() - cpu) / report.seconds
    return report.modules / (report.seconds - ready[0]), share


def scaling(options):
    rates = {}
    for jobs in (1, 2):
        rates[jobs], share = rate(jobs, options.modules, options.backend)
        print(f"{jobs} workers: {rates[jobs]:.2f} modules/s; coordinator {share:.1%} of a core")
    print(f"two workers against one: {rates[2] / rates[1]:.2f}x")


def resident_megabytes(root):
    """Of a process, and of all its descendants together. None once it has ended."""
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,rss="])
    rows = [tuple(map(int, line.split())) for line in table.splitlines()]
    sizes = {pid: kilobytes / 1024 for pid, _, kilobytes in rows}
    family = [root]
    for member in family:
        family += [pid for pid, parent, _ in rows if parent == member]
    return (sizes[root], sum(sizes[pid] for pid in family[1:])) if sizes.get(root) else None


def sample_memory(pid, interval):
    samples = []
    while sample := resident_megabytes(pid):
        samples.append(sample)
        time.sleep(interval)
    return samples


def print_memory(samples):
    quarters = [samples[len(samples) * n // 4 : len(samples) * (n + 1) // 4] for n in range(4)]
    for column, name in enumerate(("coordinator", "workers")):
        medians = [statistics.median(sample[column] for sample in part) for part in quarters]
        sizes = ", ".join(f"{size:.0f}" for size in medians)
        ratio = medians[3] / medians[1]
        print(f"{name}: {sizes} MiB, median by quarter; last against second: {ratio:.2f}x")


def memory(options):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "hlocheck.difftest.cli", "fuzz", "--out", folder]
        with subprocess.Popen([*command, "--time", str(options.seconds), *options.fuzz]) as process:
            print_memory(sample_memory(process.pid, options.seconds / 200))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    scale, watch = commands.add_parser("scaling"), commands.add_parser("memory")
    scale.add_argument("--modules", type=int, default=1024)
    scale.add_argument("--backend", default="gpu")
    scale.set_defaults(run=scaling)
    watch.add_argument("--seconds", type=float, default=3600)
    watch.add_argument("fuzz", nargs="*")
    watch.set_defaults(run=memory)
    arguments = parser.parse_args()
    arguments.run(arguments)
