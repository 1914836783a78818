"""PyTorch's modules and functions, as they are. `tox -e torch` runs these."""

import copy
import inspect
from functools import partial

import numpy as np
import pytest

from hlocheck import difftest, ref
from hlocheck.difftest.frontends.table import load_program
from hlocheck.ir.values import flatten

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")
nn, F = torch.nn, torch.nn.functional

torch.manual_seed(0)
X, IMAGE, KERNEL, HEADS = (
    torch.randn(x) for x in [(6, 8), (2, 4, 8, 8), (6, 4, 3, 3), (1, 2, 6, 8)]
)
IDS = torch.tensor([3, 0, 5, 1, 3])


def gradient(function):
    def run(*args):
        args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
        return torch.autograd.grad(
            function(*args).sin().sum(), [x for x in args if x.requires_grad]
        )

    return run


def through_views(x, ids):
    y = x.clone()
    part = y.t()[2:5]
    part.add_(1)
    y.diagonal().zero_()
    y[ids[:4], 1:3] *= 2
    y.unsqueeze_(0)
    y[y > 1] = 3
    return y, part, x.unfold(1, 3, 2), x[1::2, 3].expand(2, 3)


def attention(q):
    return F.scaled_dot_product_attention(q, q.flip(2), q * 2, is_causal=True)


OPS = {
    "activations": (lambda x: (F.gelu(x), F.silu(x), F.softplus(x), x.log_softmax(0)), X),
    "arithmetic": (lambda x, i: (x % 0.7, (i - 3) // 2, x.sign(), x.tanh().erfinv()), X, IDS),
    "norms": (lambda x: (F.layer_norm(x, (8,)), F.group_norm(x, 2), F.rms_norm(x, (8,))), IMAGE),
    "orders": (lambda x: (x.sort(1, True), x.topk(3), x.max(1), x.cumsum(0), x.cumprod(1)), X),
    "convolutions": (lambda x, w: (F.conv2d(x, w, None, 2, 1), F.conv_transpose2d(x, w[:4], None, 2, 1, 1, 2)), IMAGE, KERNEL),
    "pools": (lambda x: (F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, True), F.adaptive_avg_pool2d(x, 3)), IMAGE),
    "resizing": (lambda x: (F.interpolate(x, 11, mode="bilinear"), F.pad(x, (1, 2, 1, 0), "reflect")), IMAGE),
    "indexing": (lambda x, i: (F.embedding(i, x), x.index_add(0, i, x[:5]), x.scatter_add(1, i[:, None], x), x[x > 0]), X, IDS),
    "factories": (lambda x: x * torch.arange(8) + torch.linspace(0, 1, 8) + torch.tensor([1.5]) + torch.eye(6, 8), X),
    "complex": (lambda x: (torch.fft.irfft(torch.fft.rfft(x, norm="ortho").conj()), torch.view_as_real(torch.polar(x.abs(), x))), X),
    "algebra": (lambda x: (torch.linalg.cholesky(x @ x.T), torch.linalg.solve(x @ x.T, x)), X),
    "cond": (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), X),
    "views": (through_views, X, IDS),
    "attention": (attention, HEADS),
    "batch norm": (nn.Sequential(nn.BatchNorm2d(4).eval(), nn.ReLU(True), nn.BatchNorm2d(4), nn.InstanceNorm2d(4)), IMAGE),
    "recurrent": (nn.LSTM(8, 8), HEADS[0]),
    "encoder": (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), HEADS[0]),
    "gradient of attention": (gradient(attention), HEADS),
    "gradient of a loss": (gradient(lambda x, i: F.cross_entropy(F.embedding(i, x), i)), X, IDS),
    "gradient of a convnet": (gradient(lambda x, w: F.avg_pool2d(F.max_pool2d(F.conv2d(x, w), 2), 2)), IMAGE, KERNEL),
}  # fmt: skip


@pytest.mark.parametrize("name", OPS)
def test_the_export_computes_what_pytorch_does(name):
    function, *args = OPS[name]
    program = load_program(function, args)
    # A parameter that held a computed value would leave that computation unchecked.
    given = [*args, *(function.state_dict().values() if isinstance(function, nn.Module) else ())]
    assert {x.tobytes() for x in program.args} <= {x.numpy().tobytes() for x in given}
    expected = torch.utils._pytree.tree_leaves(function(*args))
    for found, wanted in zip(
        flatten(ref.run(program.module, *program.args)), expected, strict=True
    ):
        np.testing.assert_allclose(found, wanted.detach(), rtol=1e-4, atol=1e-5)
    verdict = difftest.check(function, *args)
    assert verdict, verdict
    assert verdict.judged == "PyTorch's own call"


class Block(nn.Module):
    def __init__(self, activation=F.gelu):
        super().__init__()
        self.norm, self.mlp, self.activation = nn.LayerNorm(8), nn.Linear(8, 8), activation

    def forward(self, x):
        return x + self.activation(self.mlp(self.norm(x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x, *, scale=1.0):
        for layer in self.layers:
            x = layer(x)
        return {"hidden": x * scale, "extras": [x.argmax(-1)]}


MODEL = Model()
LINE = f"{__file__}:{inspect.getsourcelines(Block.forward)[1] + 1}"


@pytest.mark.parametrize("backend", [None, "xla"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_module_with_keywords_and_nested_results(backend, dtype):
    model = copy.deepcopy(MODEL).to(dtype)
    verdict = difftest.check(model, X.to(dtype), kwargs={"scale": 2.0}, backend=backend)
    assert verdict, verdict
    assert verdict.backend == (backend or "torch")
    assert [x.name for x in verdict.outputs] == ["result['hidden']", "result['extras'][0]"]


def test_numerics_names_the_line_and_the_submodule():
    report = str(difftest.numerics(copy.deepcopy(MODEL).bfloat16(), X.bfloat16()))
    assert LINE in report
    assert "layers." in report


def test_a_call_that_differs_from_its_export_does_not_pass():
    calls = iter([1, 1.001])
    verdict = difftest.check(lambda x: x.sin() * next(calls), X)
    assert verdict.verdict == "fail"
    assert "exporter's fault" in verdict.message


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (torch.linalg.eigvals, "linalg_eig"),
        (np.tanh, "`__array__`"),
        (F.dropout, "model.eval()"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "`numpy`"),
        (lambda x: (x, x.sum().item()), "result[1] is not a tensor"),
    ],
)
def test_what_cannot_be_exported_is_named(function, named):
    verdict = difftest.check(function, X[:, :6])
    assert verdict.verdict == "unsupported"
    assert named in verdict.message


def test_python_may_branch_on_a_value():
    verdict = difftest.check(lambda x: x.exp() if x.sum() > -99 else x, X)
    assert verdict
    assert "Python read a tensor's value" in verdict.message


def test_a_float_that_python_reads_is_not_taken_for_a_constant():
    x = X.bfloat16()
    assert difftest.compare(lambda x: x * x.exp().mean().item(), lambda x: x * x.exp().mean(), x)


def test_nothing_of_the_users_is_changed():
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls, self.seen = nn.BatchNorm1d(8), 0, []

        def forward(self, x):
            self.calls += 1
            self.seen.append(x)
            with torch.no_grad():
                self.norm.weight.mul_(2)
            y = self.norm(x.mul_(3)) + total.add_(self.calls)
            y.sum().backward()
            return y.detach()

    model, x, total = Restless(), X.clone(), torch.zeros(8)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    pending = (model.norm.weight**2).sum()
    assert difftest.check(model, x)
    assert difftest.compare(lambda x: model(x), model, x)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert (model.calls, model.seen, model.norm.weight.grad) == (0, [], None)
    assert torch.equal(x, X)
    assert not total.any()
    assert torch.equal(generator, torch.get_rng_state())
    pending.backward()


def test_a_bf16_copy_passes_and_a_wrong_layer_is_named():
    assert difftest.compare(copy.deepcopy(MODEL).bfloat16(), MODEL, X)
    for dtype in torch.float32, torch.bfloat16:
        wrong = copy.deepcopy(MODEL).to(dtype)
        wrong.layers[2].norm.eps = 1e-6
        verdict = difftest.compare(wrong, MODEL, X)
        assert verdict.verdict == "fail"
        assert verdict.source.startswith(f"{LINE} (layers.2.norm/")
        assert verdict.plain_source.startswith(f"{LINE} (layers.2.norm/")


def test_a_port_between_frameworks():
    plain = jax.jit(partial(jax.nn.gelu, approximate=False))
    for x in X, X.bfloat16(), X.numpy():
        assert difftest.compare(F.gelu, plain, x, grad=True)
        assert difftest.compare(jax.nn.silu, F.gelu, x).verdict == "fail"


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w, share):
        context.save_for_backward(x, w)
        context.share = share
        return x @ w.T

    @staticmethod
    def backward(context, g):
        x, w = context.saved_tensors
        return g @ w, context.share * g.T @ x, None


@pytest.mark.parametrize("share", [1, 1.01])
def test_an_autograd_function_and_the_gradient_of_a_weight(share):
    plain = nn.Linear(8, 4, bias=False)
    candidate = copy.deepcopy(plain)
    candidate.forward = lambda x: Product.apply(x, candidate.weight, share)
    verdict = difftest.compare(candidate, plain, X, grad=True)
    failed = [x.name for x in verdict.outputs if x.verdict != "pass"]
    assert failed == ([] if share == 1 else ["gradient of weight"])
    assert share == 1 or verdict.source.startswith(__file__)
    assert plain.weight.grad is None


@pytest.mark.parametrize("plain", [torch.matmul, jax.numpy.matmul, np.matmul])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_kernel_that_cannot_be_looked_into(plain, dtype):
    def kernel(a, b, terms=None):
        out = torch.empty(len(a), b.shape[1])
        out.numpy()[:] = a.float().numpy()[:, :terms] @ b.float().numpy()[:terms]
        return out.to(a.dtype)

    a, b = torch.randn(16, 200).to(dtype), torch.randn(200, 24).to(dtype)
    verdict = difftest.compare(kernel, plain, a, b)
    assert verdict, verdict
    assert difftest.compare(partial(kernel, terms=199), plain, a, b).verdict == "fail"


def test_a_lazy_module_is_left_without_weights():
    model, x = torch.nn.LazyLinear(3), torch.ones(2, 4)
    for verdict in difftest.check(model, x), difftest.compare(model, model, x):
        assert verdict.verdict == "unsupported"
        assert "LazyLinear has no weights yet" in verdict.message
    assert model.has_uninitialized_params()
