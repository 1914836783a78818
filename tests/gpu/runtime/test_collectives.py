import threading
from functools import partial

import moe_dispatch
import numpy as np
import pytest
from support import hlo, normal

from hlocheck import difftest, gpu, ir, ref
from hlocheck.gpu.devices.simulator import SimulatedNccl
from hlocheck.gpu.options import Options, Topology
from hlocheck.gpu.passes.combine import combine_all_reduces
from hlocheck.gpu.passes.ragged import ragged_by_host, ragged_to_dense
from hlocheck.ir.values import flatten

SUM = "x = f32[40] parameter(0)\nr = f32[40] all-reduce(x), replica_groups={}, to_apply={add f32}"
ARGS = [[np.full(40, n, np.float32)] for n in range(1, 5)]
RAGGED = """x = s32[4] parameter(0)\ny = s32[4] parameter(1)\na = s32[2] parameter(2)\nb = s32[2] parameter(3)
    c = s32[2] parameter(4)\nd = s32[2] parameter(5)\nr = s32[4] ragged-all-to-all(x, y, a, b, c, d), replica_groups={{0,1}}"""


def branches(first, second):
    """Device 0 runs one instruction on p, and the others another."""
    arms = ", ".join(f"{{ p = f32[40] parameter(0)\nr = f32[40] {op} }}" for op in (first, second))
    return hlo(
        f"x = f32[40] parameter(0)\ni = s32[] convert(replica-id())\nr = conditional(i, x, x), branch_computations={{{arms}}}"
    )


@pytest.fixture(params=["ref", "gpu"])
def replicate(request):
    if request.param == "ref":
        return ref.run_replicated
    return lambda module, args: gpu.compile(
        module, gpu.Simulator(), all_reduce="nccl", ragged="nccl"
    ).run_replicated(args)


def test_a_deadlock_says_who_waits(replicate):
    with pytest.raises(ir.ExecutionError, match="deadlock: device 0 waits"):
        replicate(branches("all-reduce(p), to_apply={add f32}", "negate(p)"), ARGS)


def test_mismatched_collectives_are_reported(replicate):
    with pytest.raises(ir.ExecutionError, match="mismatched collectives: device"):
        replicate(
            branches("all-reduce(p), to_apply={add f32}", "all-reduce(p), to_apply={multiply f32}"),
            ARGS,
        )


def ragged_args(places=(0, 0), expected=(1, 1)):
    tables = [[(0, 1), (1, 1), places, expected], [(0, 1), (1, 1), (1, 1), (1, 1)]]
    return [
        [np.int32([1, 2, 3, 4]) * 10**n, np.zeros(4, np.int32), *map(np.int32, own)]
        for n, own in enumerate(tables)
    ]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"expected": (1, 2)}, "device 1 sends 1 rows to device 0.* expects 2"),
        ({"places": (0, 4)}, "land at row 4|overrun"),
    ],
)
def test_bad_ragged_tables_name_the_devices(replicate, change, words):
    with pytest.raises(ir.ExecutionError, match=words):
        replicate(hlo(RAGGED), ragged_args(**change))


def test_overlapping_ragged_updates_are_an_error():
    with pytest.raises(ir.ExecutionError, match="overlap rows from device 0"):
        ref.run_replicated(hlo(RAGGED), ragged_args(places=(0, 1)))


@pytest.mark.parametrize("nccl_version", [0, 22700])
def test_a_barrier_by_all_gather_orders_peer_memory(nccl_version):
    program = gpu.compile(hlo(RAGGED), gpu.Simulator(nccl_version=nccl_version), barrier="nccl")
    results = program.run_replicated(ragged_args())
    assert [r.tolist() for r in results] == [[1, 10, 0, 0], [2, 20, 0, 0]]


def test_poisoned_ragged_output(device):
    results = gpu.compile(hlo(RAGGED), device, poison_ragged_output=True).run_replicated(
        ragged_args()
    )
    assert [r.tolist() for r in results] == [[1, 10, -1, -1], [2, 20, -1, -1]]


@pytest.mark.parametrize(
    ("simulator", "strategy"),
    [
        ({}, "one_shot_all_reduce"),
        ({"peer_access": False}, "nccl_all_reduce"),
        ({"peer_access": False, "nccl_version": 2708}, "nccl_all_gather"),
        ({"peer_access": False, "nccl_version": 0}, "nccl_all_gather"),
    ],
)
def test_all_reduce_falls_back(simulator, strategy):
    program = gpu.compile(hlo(SUM.replace("f32", "bf16")), gpu.Simulator(**simulator))
    results = program.run_replicated([[x.astype(ir.element_type("bf16").dtype)] for (x,) in ARGS])
    assert strategy in program.strategies()
    assert all((result == 10).all() for result in results)


@pytest.mark.parametrize("seed", range(3))
def test_a_one_shot_all_reduce_can_be_launched_again_and_again(seed):
    lines = [f"x{n + 1} = all-reduce(x{n}), to_apply={{add f32}}" for n in range(5)]
    program = gpu.compile(
        hlo("\n".join(["x0 = f32[3000] parameter(0)", *lines])), gpu.Simulator(seed)
    )
    for value in (1, 2):
        assert all(
            (r == value * 3**5).all()
            for r in program.run_replicated([[np.full(3000, value, np.float32)]] * 3)
        )


def test_after_a_failure_or_a_timeout_the_next_run_works(device):
    threads, program = threading.active_count(), gpu.compile(hlo(SUM), device)
    with pytest.raises(ir.InputError, match="argument 0"):
        program.run_replicated([*ARGS[:3], [normal(3)]])
    forever = "x = f32[40] parameter(0)\nw = while(x), condition={ p = f32[40] parameter(0)\nc = pred[] constant(true) }, body={ p = f32[40] parameter(0)\nr = all-reduce(p), to_apply={add f32} }"
    with pytest.raises(ir.LimitError, match="had not finished") as caught:
        gpu.compile(hlo(forever), device).run_replicated(ARGS, timeout=0.2)
    assert caught.value.limit == "timeout"
    assert all((result == 10).all() for result in program.run_replicated(ARGS))
    assert threading.active_count() <= threads


def test_ctrl_c_ends_every_device(monkeypatch):
    program, wait = gpu.compile(hlo(SUM), gpu.Simulator()), threading.Event.wait

    def interrupted(event, timeout=None):
        if timeout == 600:
            raise KeyboardInterrupt
        return wait(event, timeout)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Event, "wait", interrupted)
        program.run_replicated(ARGS)
    assert all((result == 10).all() for result in program.run_replicated(ARGS))


def on_two_ranks(action):
    cluster = gpu.Simulator().cluster(2)
    ends = cluster.communicators((0, 1))
    assert isinstance(ends[0], SimulatedNccl)

    def work(rank):
        source, target = (cluster.devices[rank].allocate(4) for _ in range(2))
        cluster.devices[rank].fill(source, rank)
        action(ends[rank], source, target)
        return cluster.devices[rank].read(target)[0]

    return cluster.run(work, 60, lambda: None)


@pytest.mark.parametrize(
    ("access", "words"),
    [
        (lambda device, _, target: device.read(target), "reads .* be writing"),
        (lambda device, source, _: device.fill(source, 9), "writes .* be reading"),
    ],
)
def test_the_side_stream_must_be_joined_before_its_buffers_are_touched(access, words):
    def swap(peers, source, target, joins):
        with peers.device.side_stream(), peers.group():
            peers.send(source, 1 - peers.rank)
            peers.recv(target, 1 - peers.rank)
        peers.device.read(source)
        if joins:
            peers.device.join_side_stream()
        access(peers.device, source, target)
        peers.device.join_side_stream()

    assert on_two_ranks(partial(swap, joins=True)) == [1, 0]
    with pytest.raises(ir.ExecutionError, match=f"race: the main stream {words}"):
        on_two_ranks(partial(swap, joins=False))


def test_the_simulated_communicator_keeps_nccls_rules():
    def swap(peers, source, target):
        peers.send(source, 1 - peers.rank)
        peers.recv(target, 1 - peers.rank)

    def grouped(peers, source, target):
        with peers.group():
            swap(peers, source, target)

    assert on_two_ranks(grouped) == [1, 0]
    with pytest.raises(ir.ExecutionError, match="deadlock"):
        on_two_ranks(swap)
    for element, opcode in (("s16", "add"), ("u32", "xor")):
        with pytest.raises(ir.ExecutionError, match="cannot"):
            on_two_ranks(
                partial(SimulatedNccl.all_reduce, element=ir.element_type(element), opcode=opcode)
            )


@pytest.mark.parametrize("channel", [False, True])
@pytest.mark.parametrize("rewrite", [ragged_to_dense, ragged_by_host])
@pytest.mark.parametrize("groups", ["{}", "{{5,0,4,1},{3,7,2,6}}"])
def test_ragged_passes_keep_the_meaning(rewrite, channel, groups):
    peers = 8 if groups == "{}" else 4
    text = (
        RAGGED.replace("[2]", f"[{peers}]")
        .replace("[4] parameter(0)", "[9] parameter(0)")
        .replace("y = s32[4]", "y = s32[9]")
        .replace("r = s32[4]", "r = s32[9]")
    )
    module = hlo(
        text.replace("{{0,1}}", groups + ", channel_id=4" * channel),
        "num_partitions=8" if channel else "replica_count=8",
    )
    order = list(range(8)) if groups == "{}" else [5, 0, 4, 1, 3, 7, 2, 6]
    ones = np.ones(peers, np.int32)
    args = [
        [
            np.arange(9, dtype=np.int32) + 10 * d,
            -np.ones(9, np.int32),
            np.arange(peers, dtype=np.int32)[::-1],
            ones,
            ones * (order.index(d) % peers),
            ones,
        ]
        for d in range(8)
    ]
    after = rewrite(
        module,
        Options(ragged="dense", host_size=2),
        Topology(module.replica_count, module.num_partitions),
    )
    channels = [op.attr("channel_id") for op in after.entry.walk() if "all-to-all" in op.opcode]
    assert len(channels) > 2
    assert (
        None not in channels and len(set(channels)) == len(channels)
        if channel
        else set(channels) == {None}
    )
    np.testing.assert_array_equal(ref.run_replicated(after, args), ref.run_replicated(module, args))


def test_small_all_reduces_combine_unless_one_needs_the_other():
    reduce = ", to_apply={add f32}\n"
    module = hlo(
        f"x = f32[40] parameter(0)\na = all-reduce(x){reduce}n = negate(a)\nb = all-reduce(add(x, x)){reduce}c = all-reduce(n){reduce}r = tuple(b, c)"
    )
    after = combine_all_reduces(module)
    assert sum(op.opcode == "all-reduce" for op in after.entry.walk()) == 2
    np.testing.assert_array_equal(ref.run_replicated(after, ARGS), ref.run_replicated(module, ARGS))


@pytest.mark.parametrize(("opcode", "verdict"), [("add", "pass"), ("maximum", "fail")])
def test_a_partitioned_module_against_its_original(device, opcode, verdict):
    product = "d = f32[{}] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
    original = hlo(
        "x = f32[5,8] parameter(0), sharding={devices=[2,2]0,2,1,3}\nw = f32[8] parameter(1), sharding={devices=[2,2]<=[4] last_tile_dim_replicate}\n"
        + product.format(5)
        + ", sharding={devices=[2,2]0,2,1,3 last_tile_dim_replicate}"
    )
    summed = f"\nr = all-reduce(d), channel_id=1, use_global_device_ids=true, replica_groups={{{{0,2}},{{1,3}}}}, to_apply={{{opcode} f32}}"
    local = hlo(
        "x = f32[3,4] parameter(0)\nw = f32[4] parameter(1)\n" + product.format(3) + summed,
        "num_partitions=4",
    )
    assert (
        difftest.check(local, normal(5, 8), normal(8), against=original, device=device).verdict
        == verdict
    )


@pytest.mark.parametrize("options", moe_dispatch.STRATEGIES, ids=str)
def test_mixture_of_experts_on_two_hosts(device, options):
    module, device_args, expected = moe_dispatch.example()
    np.testing.assert_array_equal(flatten(tuple(ref.run_replicated(module, device_args))), expected)
    np.testing.assert_array_equal(
        gpu.compile(module, device, **options).run_replicated(device_args), expected
    )


def test_a_region_may_be_manual_along_only_some_axes(device):
    """Devices 0 and 2 have the first two rows. The columns' axis is left to the partitioner."""
    text = """x = s32[4,2] parameter(0), sharding={devices=[2,2]0,2,1,3}
        part = s32[2,2] custom-call(x), custom_call_target="SPMDFullToShardShape", sharding={devices=[1,2,2]0,1,2,3 last_tile_dims={manual}}, backend_config="unspecified_dims=[1]"
        turned = reverse(part), dimensions={0}
        r = s32[4,2] custom-call(turned), custom_call_target="SPMDShardToFullShape", sharding={devices=[2,2]0,2,1,3}, backend_config="unspecified_dims=[1]" """
    x = np.arange(8, dtype=np.int32).reshape(4, 2)
    result = gpu.compile(hlo(text, "num_partitions=4"), device).run(x)
    np.testing.assert_array_equal(result, x[[1, 0, 3, 2]])
