"""The `pjrt` backend: on a mock plugin throughout, and on XLA's CUDA plugin as far as that goes."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import hlo, normal

from hlocheck import difftest, ir
from hlocheck.difftest.backends import get_backend
from hlocheck.difftest.backends.foreign import RUNNERS
from hlocheck.difftest.findings.reproducer import standalone_script
from hlocheck.difftest.transform.runs import Run

pytest.importorskip("jaxlib")
NEGATE = "x = f32[2,3] parameter(0)\ny = negate(x)"


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs a C compiler, on Linux")
    path, source = (
        tmp_path_factory.mktemp("pjrt") / "mock.so",
        Path(__file__).with_name("mock_pjrt_plugin.c"),
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", "-o", path, source], check=True)
    return str(path)


@pytest.mark.parametrize(
    ("options", "verdict", "said"),
    [
        ({}, "pass", "mock 1.0, PJRT 0.40"),
        ({"format": "hlo"}, "pass", "mock"),
        ({"client_fault": 1}, "unsupported", "UNIMPLEMENTED: no such op here"),
        ({"client_fault": 2}, "fail", "SIGABRT"),
        ({"client_fault": 3}, "fail", "wrong result"),
    ],
)
def test_verdicts(plugin, options, verdict, said):
    found = difftest.check(hlo(NEGATE), normal(2, 3), backend="pjrt", plugin=plugin, **options)
    assert found.verdict == verdict and said in str(found)


def test_each_device_gets_its_own_arguments(plugin):
    backend, args = get_backend("pjrt", plugin=plugin), [[normal(2, 3, seed=n)] for n in range(3)]
    results = backend.run(hlo(NEGATE, "replica_count=2"), args[:2])
    assert [x.tolist() for x in results] == [(-x).tolist() for (x,) in args[:2]]
    with pytest.raises(ir.UnsupportedError, match="needs 3 devices, and the plugin has 2"):
        backend.run(hlo(NEGATE, "replica_count=3"), args)


def test_the_script_stands_alone(plugin):
    run = Run(hlo(NEGATE), [[normal(2, 3)]], {"plugin": plugin, "client_fault": 3})
    script = standalone_script(run, "pjrt")
    assert "import hlocheck" not in script and "from hlocheck" not in script
    ended = subprocess.run([sys.executable, "-"], input=script, capture_output=True, text=True)
    assert "WRONG: 1 of 6" in ended.stderr


def test_what_is_no_plugin_is_named(tmp_path):
    with pytest.raises(ir.InputError, match=r"needs -O plugin=PATH.*no file nowhere"):
        get_backend("pjrt", plugin="nowhere")
    (path := tmp_path / "notes.so").write_text("text")
    with pytest.raises(ir.InputError, match=r"notes\.so does not start"):
        get_backend("pjrt", plugin=str(path)).require_available()


def test_the_cuda_plugin_compiles_what_this_backend_would_send():
    """Without a GPU it has no client, so it is asked through a topology."""
    if not find_spec("jax_plugins") or not find_spec("jax_plugins.xla_cuda12"):
        pytest.skip("needs the xla-gpu extra")
    from hlocheck.difftest.backends.xla_gpu.targets import target_spec

    script = f"""import pjrt_runner as client, xla_gpu_runner as gpu
api, topology = gpu._plugin(), {{"target_config": gpu._target({target_spec("A100")[1]!r}), "topology": "1x1x1"}}
options = client.compile_options([1, 1], {{"xla_gpu_autotune_level": 0, "xla_gpu_cuda_data_dir": gpu._TOOLKIT}})
print(len(api.numbers("stablehlo_current_version")), bool(api.compile_for(topology, client.code_for(api, {str(hlo(NEGATE))!r}, "mlir"), options)))"""
    ended = subprocess.run(
        [sys.executable, "-Bc", script], cwd=RUNNERS, capture_output=True, text=True
    )
    assert ended.stdout.split() == ["3", "True"], ended.stderr
