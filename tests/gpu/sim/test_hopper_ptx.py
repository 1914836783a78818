"""`wgmma`, bulk copies and mbarriers: a right kernel, and then each of its waits left out."""

import numpy as np
import pytest
from ptx_support import pointer, run, trips, without

from hlocheck.gpu import sim

A, B = np.random.default_rng(0).integers(-8, 8, (2, 64, 64)).astype(np.float16)
FULL, EMPTY = "[%s+16000]", "[%s+16008]"
SETUP = f"setp.eq.u32 %p0, %i, 0; @%p0 mbarrier.init.shared.b64 {FULL}, 1; @%p0 mbarrier.init.shared.b64 {EMPTY}, 1; bar.sync 0;"
LOAD = "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes"
FENCE, WAIT = "wgmma.fence.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"
COMMIT, PROXY = "wgmma.commit_group.sync.aligned;", "fence.proxy.async.shared::cta;"
MMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r1, %r2, %r3}"
RESULT = "mad.wide.u32 %rd0, %i, 16, %out; st.global.v4.b32 [%rd0], {%r0, %r1, %r2, %r3};"


def wait_for(barrier, parity):
    return f"{{ .reg .pred done; L: mbarrier.try_wait.parity.shared.b64 done, {barrier}, {parity}; @!done bra L; }}"


def descriptor(register, offset, leading, stride, swizzle):
    fields = leading << 12 | stride << 28 | {0: 0, 128: 1, 64: 2, 32: 3}[swizzle] << 62
    return f"cvt.u64.u32 {register}, %s; add.u64 {register}, {register}, {offset}; bfe.u64 {register}, {register}, 4, 14; or.b64 {register}, {register}, {fields};"


def tensor(array, box, swizzle=0):
    memory = pointer(np.ascontiguousarray(array))
    strides = (array.shape[1] * array.itemsize,)
    return sim.TensorMap(memory, array.itemsize, array.shape[::-1], strides, box, swizzle)


def matrix(words):
    """By the manual: a thread has two neighbours in a row of its warp's 16, and two 8 rows down."""
    result = np.zeros((64, 8), np.float32)
    for (thread, n), value in np.ndenumerate(words.view(np.float32).reshape(128, 4)):
        result[thread // 32 * 16 + thread % 32 // 4 + n // 2 * 8, thread % 4 * 2 + n % 2] = value
    return result


# A producer warp feeds a consumer warpgroup through one buffer, 16 columns at a time.
PIPELINE = f"""{SETUP} mov.b32 %r9, 0; mov.b32 %r8, 0; setp.lt.u32 %p1, %i, 128; @%p1 bra CONSUME;
setp.ne.u32 %p1, %i, 128; @%p1 ret; mov.b32 %r8, 1;
PRODUCE: {wait_for(EMPTY, "%r8")} mbarrier.arrive.expect_tx.shared.b64 _, {FULL}, 2304;
{LOAD} [%s], [%a, {{%r9, 0}}], {FULL}; {LOAD} [%s+2048], [%b, {{%r9, 0}}], {FULL};
xor.b32 %r8, %r8, 1; add.u32 %r9, %r9, 16; setp.lt.u32 %p1, %r9, 64; @%p1 bra PRODUCE; ret;
CONSUME: {wait_for(FULL, "%r8")} {descriptor("%rd1", 0, 0, 256, 32)} {descriptor("%rd2", 2048, 0, 256, 32)}
setp.ne.u32 %p2, %r9, 0; {FENCE} {MMA}, %rd1, %rd2, %p2, 1, 1, 0, 0; {COMMIT} {WAIT}
@%p0 mbarrier.arrive.shared.b64 _, {EMPTY};
xor.b32 %r8, %r8, 1; add.u32 %r9, %r9, 16; setp.lt.u32 %p1, %r9, 64; @%p1 bra CONSUME; {RESULT}"""


def maps():
    return tensor(A, (16, 64), 32), tensor(B[:8], (16, 8), 32)


def test_a_producer_warp_feeds_a_consumer_warpgroup():
    assert (matrix(run(PIPELINE, 512, *maps(), threads=160)) == A @ B[:8].T).all()


RELEASE = f"@%p0 mbarrier.arrive.shared.b64 _, {EMPTY};"
FAULTS = {
    "no wait for the copy": ("race", "copy at line .* still writes", without(PIPELINE, wait_for(FULL, "%r8"))),
    "no wait for the consumer": ("barrier", "expects no more", without(PIPELINE, wait_for(EMPTY, "%r8"))),
    "no wait for the product": ("race", "wgmma at line .* still reads", without(PIPELINE, WAIT)),
    "no commit": ("race", "wgmma at line .* still reads", without(PIPELINE, COMMIT)),
    "early release": ("race", "no wait between", without(PIPELINE, RELEASE).replace(WAIT, RELEASE + WAIT)),
    "early use": ("race", "reads a register", PIPELINE.replace(WAIT, "add.f32 %r7, %r0, %r1;" + WAIT)),
    "early use of a copy": ("race", "reads a register", PIPELINE.replace(WAIT, "mov.b32 %r6, %r0; neg.f32 %r7, %r6;" + WAIT)),
    "no fence": ("race", "no wgmma.fence", without(PIPELINE, FENCE)),
    "too many bytes": ("barrier", "for ever", PIPELINE.replace("2304", "2320")),
    "too few bytes": ("barrier", "for ever", PIPELINE.replace("2304", "2048")),
    "no barrier after init": ("race", "no barrier", without(PIPELINE, "bar.sync 0;")),
    "no init": ("uninitialised", "no init", without(PIPELINE, f"@%p0 mbarrier.init.shared.b64 {FULL}, 1;")),
    "three warps": ("barrier", "only 96 threads", PIPELINE.replace("setp.lt.u32 %p1, %i, 128", "setp.lt.u32 %p1, %i, 96")),
    "misaligned": ("alignment", "128 bytes", PIPELINE.replace("[%s+2048]", "[%s+2064]")),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_of_the_pipeline_is_caught(fault):
    trips(*FAULTS[fault], 512, *maps(), threads=160)


COPY_IN = "".join(f"ld.global.b32 %r0, [%theirs+{n}]; st.shared.b32 [%own+{n}], %r0;" for n in range(0, 2560, 512))  # fmt: skip


@pytest.mark.parametrize("transposed", [0, 1])
def test_wgmma_reads_core_matrices_that_threads_have_stored(transposed):
    """With no swizzle, a matrix is made of cores: 8 rows of 16 bytes, each core contiguous."""
    cores = [m[:, :16].reshape(-1, 8, 2, 8).transpose(0, 2, 1, 3) for m in (A, B[:16])]
    stored = np.concatenate([c.swapaxes(2, 3) if transposed else c for c in cores])
    body = f"""{COPY_IN} {PROXY} bar.sync 0; {descriptor("%rd1", 0, 128, 256, 0)} {descriptor("%rd2", 2048, 128, 256, 0)}
    {FENCE} {MMA}, %rd1, %rd2, 0, -1, 1, {transposed}, {transposed}; {COMMIT} {WAIT} {RESULT}"""
    assert (matrix(run(body, 512, stored, threads=128)) == -A[:, :16] @ B[:8, :16].T).all()
    trips("race", "no fence.proxy.async", without(body, PROXY), 512, stored, threads=128)
    trips("race", "no barrier", without(body, "bar.sync 0;"), 512, stored, threads=128)
    trips("race", "no fence.proxy.async", body.replace(PROXY, f"setp.eq.u32 %p0, %i, 0; @%p0 {PROXY}"), 512, stored, threads=128)  # fmt: skip


def test_a_tensor_copy_swizzles_and_fills_with_zeros():
    words = np.arange(1, 6 * 40 + 1, dtype=np.uint32).reshape(6, 40)
    body = f"""{SETUP} @%p0 mbarrier.arrive.expect_tx.shared.b64 _, {FULL}, 1024; @%p0 {LOAD} [%s], [%a, {{12, -1}}], {FULL};
    {wait_for(FULL, 0)} ld.shared.b32 %r0, [%own]; st.global.b32 [%mine], %r0;"""
    result = run(body, 256, tensor(words, (32, 8), 128), threads=256).reshape(8, 8, 4)
    box = np.pad(words, ((1, 1), (0, 4)))[:, 12:].reshape(8, 8, 4)
    assert all((result[row, np.arange(8) ^ row] == box[row]).all() for row in range(8))
    only_one_waits = body.replace(wait_for(FULL, 0), f"setp.ge.u32 %p1, %i, 32; @%p1 bra GO; {wait_for(FULL, 0)} GO: bar.sync 1, 256;")  # fmt: skip
    assert (run(only_one_waits, 256, tensor(words, (32, 8), 128), threads=256) == result.ravel()).all()  # fmt: skip
    trips("race", "wait", without(only_one_waits, "bar.sync 1, 256;"), 256, tensor(words, (32, 8), 128), threads=256)  # fmt: skip
    with pytest.raises(sim.SanitizerError, match="multiples of 16 bytes"):
        tensor(words[:, :39], (32, 8))


def test_a_bulk_store_needs_its_fence_and_its_wait():
    done = "cp.async.bulk.wait_group.read 0;"
    body = f"""st.shared.b32 [%own], %i; {PROXY} bar.sync 0; setp.eq.u32 %p0, %i, 0;
    @%p0 cp.async.bulk.global.shared::cta.bulk_group [%out], [%s], 256; cp.async.bulk.commit_group; {done}
    bar.sync 1; st.shared.b32 [%own], 0;"""
    assert run(body, 64, threads=64).tolist() == list(range(64))
    trips("race", "no fence.proxy.async", without(body, PROXY), 64, threads=64)
    trips("race", "still reads", without(body, done), 64, threads=64)
    trips("race", "no wait between", without(body, "bar.sync 1;"), 64, threads=64)
    trips("race", "the block ends", body.partition(done)[0], 64, threads=64)
    trips("race", "still writes", f"{body} ld.global.b32 %r0, [%mine];", 64, threads=64)
