"""Mixture-of-experts dispatch and combine on 16 devices as 2 hosts, under every strategy.

Each device holds one expert, which here multiplies by its own number, and some tokens sorted by
the expert that they go to. One ragged-all-to-all takes them there, and another brings them back.
"""

import numpy as np

from hlocheck import difftest, ir

DEVICES, HOST_SIZE, TOKENS, WIDTH, CAPACITY = 16, 8, 6, 4, 24

TEXT = f"""
HloModule moe, replica_count={DEVICES}
ENTRY main {{
  tokens = f32[{TOKENS},{WIDTH}] parameter(0)
  send_offsets = s32[{DEVICES}] parameter(1)
  send_sizes = s32[{DEVICES}] parameter(2)
  receive_offsets = s32[{DEVICES}] parameter(3)
  receive_sizes = s32[{DEVICES}] parameter(4)
  // An op's output offsets index its receivers' buffers, so each side tells the other its own.
  there = all-to-all(receive_offsets), dimensions={{0}}
  back = all-to-all(send_offsets), dimensions={{0}}
  empty = f32[{CAPACITY},{WIDTH}] broadcast(f32[] constant(0)), dimensions={{}}
  routed = ragged-all-to-all(tokens, empty, send_offsets, send_sizes, there, receive_sizes)
  expert = f32[{CAPACITY},{WIDTH}] broadcast(f32[] convert(replica-id())), dimensions={{}}
  done = multiply(routed, expert)
  ROOT combined = ragged-all-to-all(done, tokens, receive_offsets, receive_sizes, back, send_sizes)
}}
"""

STRATEGIES = [
    {"ragged": "nccl"},
    {"ragged": "dense"},
    {"ragged": "one-shot"},
    {"ragged": "one-shot", "barrier": "nccl"},
    {"ragged": "one-shot", "host_size": HOST_SIZE},
    {"ragged": "nccl", "host_size": HOST_SIZE},
]


def example():
    """The module, each device's arguments, and each device's right result."""
    generator = np.random.default_rng(0)
    tokens = generator.standard_normal((DEVICES, TOKENS, WIDTH), np.float32)
    experts = np.sort(generator.integers(0, DEVICES, (DEVICES, TOKENS)))
    sizes = np.int32([np.bincount(row, minlength=DEVICES) for row in experts])
    tables = [t for n in (sizes, sizes.T) for t in (np.cumsum(n, 1, np.int32) - n, n)]
    expected = tokens * experts[..., None].astype(np.float32)
    return ir.parse(TEXT), list(zip(tokens, *tables, strict=True)), expected


if __name__ == "__main__":
    module, device_args, _ = example()
    for options in STRATEGIES:
        print(options, difftest.check_replicated(module, device_args, **options))
