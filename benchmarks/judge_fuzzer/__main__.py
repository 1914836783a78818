"""python -m benchmarks.judge_fuzzer --help"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")

from .running import main

main()
