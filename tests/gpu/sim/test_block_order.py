"""What excuses a race between blocks or lanes, and the faulty kernels that still trip the check."""

import numpy as np
import pytest
from ptx_support import pointer, run, trips, without

from hlocheck.gpu.sim import launching

START = "mov.u32 %r9, %ctaid.x; setp.eq.u32 %p0, %i, 0;"
BLOCKS = {"threads": 64, "blocks": 4}


def zeros(count):
    return np.zeros(count, np.uint32)


# Each block stores 64 words to `a`, and the last to arrive adds them up.
LAST_BLOCK = f"""{START}
mad.wide.u32 %rd0, %r9, 256, %theirs; st.global.b32 [%rd0], %r9;
bar.sync 1;
@%p0 atom.global.gpu.acq_rel.add.u32 %r0, [%b], 1;
@%p0 st.shared.b32 [%s], %r0; bar.sync 0; ld.shared.b32 %r0, [%s];
setp.ne.u32 %p1, %r0, 3; @%p1 bra END;
ld.global.b32 %r1, [%theirs]; ld.global.b32 %r2, [%theirs+256]; ld.global.b32 %r3, [%theirs+512];
add.u32 %r1, %r1, %r2; add.u32 %r1, %r1, %r3; st.global.b32 [%mine], %r1;
END: ret;"""
FENCED = LAST_BLOCK.replace("@%p0 atom.global.gpu.acq_rel", "membar.gl; @%p0 atom.global").replace(
    "@%p0 st.shared", "fence.acq_rel.gpu; @%p0 st.shared"
)


@pytest.mark.parametrize("batch", [64, 1 << 14])
@pytest.mark.parametrize("body", [LAST_BLOCK, FENCED], ids=["ordered atomic", "fences"])
def test_the_last_block_may_read_what_the_others_released(body, batch, monkeypatch):
    monkeypatch.setattr(launching, "CHUNK_THREADS", batch)
    assert set(run(body, 64, 256, zeros(1), **BLOCKS)) == {3}


@pytest.mark.parametrize(
    "body",
    [
        *(LAST_BLOCK.replace("acq_rel", x) for x in ("relaxed", "acquire", "release")),
        LAST_BLOCK.replace("gpu", "cta"),
        without(LAST_BLOCK, "bar.sync 1;"),
        LAST_BLOCK.replace("%r0, 3;", "%r0, 1;"),
        without(LAST_BLOCK, "@%p0 st.shared.b32 [%s], %r0;")
        .replace("ld.shared.b32 %r0, [%s];", "")
        .replace("%r0, 3;", "%r9, 3;"),
        without(FENCED, "membar.gl;"),
        without(FENCED, "fence.acq_rel.gpu;"),
    ],
    ids="relaxed acquire release cta no-barrier not-last by-number no-release no-acquire".split(),
)
def test_each_link_between_two_blocks_is_needed(body):
    reader, writer = trips("race", "block", body, 64, 256, zeros(1), **BLOCKS).touches
    assert (reader.verb, writer.verb, reader.region) == ("reads", "writes", "argument 1")
    assert reader.block != writer.block and reader.byte == writer.byte


UNLOCK = "@%p0 atom.global.gpu.release.exch.b32 %r0, [%a], 0;"
LOCK = f"""{START} @!%p0 bra IN;
SPIN: atom.global.gpu.acquire.cas.b32 %r2, [%a], 0, 1; setp.ne.u32 %p1, %r2, 0; @%p1 bra SPIN;
IN: bar.sync 0;
ld.global.b32 %r1, [%mine]; add.u32 %r1, %r1, 1; st.global.b32 [%mine], %r1;
bar.sync 1; {UNLOCK}"""


def test_a_lock_orders_the_blocks_that_hold_it():
    assert set(run(LOCK, zeros(64), zeros(1), **BLOCKS)) == {4}
    for body in (
        without(LOCK, "bar.sync 0;"),
        without(LOCK, "bar.sync 1;"),
        LOCK.replace("release", "relaxed"),
    ):
        trips("race", "block", body, zeros(64), zeros(1), **BLOCKS)
    trips("hang", "for ever", without(LOCK, UNLOCK), zeros(64), zeros(1), **BLOCKS)


def test_only_a_load_before_its_own_blocks_release_is_left_to_the_compiler():
    body, told = (
        f"{START} ld.global.b32 %r1, [%a]; {UNLOCK} bar.sync 0; st.global.b32 [%mine], %r1;",
        [],
    )
    run(body, 64, zeros(1), threads=64, unfenced=told.append)
    assert [x.verb for x in told[0].touches] == ["atomically updates", "reads"]
    trips("race", "thread", body, 64, zeros(1), threads=64)
    trips(
        "race",
        "thread",
        body.replace("release", "relaxed"),
        64,
        zeros(1),
        threads=64,
        unfenced=print,
    )
    trips("race", "block", body, 64, zeros(1), unfenced=told.append, **BLOCKS)


def test_a_block_may_wait_for_a_later_one():
    body = f"""{START} setp.eq.u32 %p1, %r9, 1; @%p1 bra SEND;
    SPIN: ld.acquire.gpu.global.b32 %r0, [%a]; setp.eq.u32 %p1, %r0, 0; @%p1 bra SPIN;
    ld.global.b32 %r1, [%b]; st.global.b32 [%mine], %r1; ret;
    SEND: st.global.b32 [%b], 7; st.release.gpu.global.b32 [%a], 1;"""
    assert run(body, 1, zeros(1), 1, threads=1, blocks=2).tolist() == [7]
    trips("race", "block", body.replace("release", "relaxed"), 1, zeros(1), 1, threads=1, blocks=2)


def test_blocks_may_store_one_equal_value():
    store = f"{START} st.global.b32 [%mine], 7;"
    assert set(run(store, 64, **BLOCKS)) == {7}
    for body in (
        store.replace("7;", "%r9;"),
        f"ld.global.b32 %r0, [%mine]; {store}".replace("7;", "%r0;"),
        f"{store} setp.eq.u32 %p1, %r9, 3; @%p1 st.global.b32 [%mine], 8;",
    ):
        assert len(trips("race", "block", body, zeros(64), **BLOCKS).touches) == 2


def test_lanes_may_store_copies_of_a_sum_that_differ_by_fusion():
    x = np.random.default_rng(0).standard_normal(32).astype(np.float32)
    body = """ld.global.f32 %r0, [%theirs]; mul.f32 %r1, %r0, %r0;
    shfl.sync.bfly.b32 %r2, %r1, 1, 31, -1; fma.rn.f32 %r3, %r0, %r0, %r2;
    shr.u32 %r4, %i, 1; mad.wide.u32 %rd0, %r4, 4, %out; st.global.f32 [%rd0], %r3;"""
    assert (run(body, 16, x).view(np.float32) == (x * x).reshape(16, 2).sum(1)).all()
    trips("race", "thread", body.replace("%r1, 1, 31", "%r1, 2, 31"), 16, x)


def test_a_hand_written_kernel_may_not_read_out_of_bounds_or_store_garbage():
    body, strict = (
        "ld.global.b32 %r0, [%theirs]; st.global.b32 [%mine], 1;",
        {"is_hand_written": True},
    )
    error = trips("bounds", "of x", body, 32, zeros(31), names=["out", "x"], **strict)
    assert error.touches[0][1:] == ("reads", 0, 31, "x", 124)
    assert set(run(body, 32, pointer(32), **strict)) == {1}
    trips("uninitialised", "nothing", body.replace("], 1", "], %r0"), 32, pointer(32), **strict)
