"""The results that XLA's autotuner saved on a user's card."""

import re
import zlib
from pathlib import Path
from typing import NamedTuple

from ....ir import InputError
from ....ir.readers.contents import read_bytes
from .targets import CARDS, card_spec

_DEVICE = re.compile(
    rb"CUDA: (\d+)\.(\d+), Cores: (\d+), GPU clock: ([\d.]+) GHz, Memory bandwidth: (\d+) GB/s, "
    rb"L2 cache: ([\d.]+) MB(?:, DNN version: ([\d.]+))?"
)
"""The key by which XLA tells cards apart. It stands as text in binary files too."""
MISS = re.compile(r"No cached config found for HLO instr: (%[\w.-]+)")
NO_MISS_FLAGS = ("xla_fail_on_autotune_cache_miss", "xla_gpu_require_complete_aot_autotune_results")


class SavedTuning(NamedTuple):
    path: Path
    contents: bytes
    """Empty for a folder, which XLA reads afresh for each fusion."""

    @staticmethod
    def read(given: str) -> "SavedTuning":
        path = Path(given).expanduser().absolute()
        if path.is_dir():
            return SavedTuning(path, b"")
        if not _DEVICE.search(contents := read_bytes(str(path))):
            raise InputError(
                f"{given} holds no autotuning results for an NVIDIA card; XLA writes them when "
                "XLA_FLAGS has --xla_gpu_dump_autotune_results_to=FILE.txtpb"
            )
        return SavedTuning(path, contents)

    @property
    def flags(self) -> dict[str, str]:
        if self.contents:
            return {"xla_gpu_load_autotune_results_from": str(self.path)}
        return {
            "xla_gpu_per_fusion_autotune_cache_dir": str(self.path),
            "xla_gpu_experimental_autotune_cache_mode": "AUTOTUNE_CACHE_MODE_READ",
        }

    @property
    def environment(self) -> dict[str, str]:
        """XLA loads results once in a process and keeps them, so each set needs its own worker."""
        return {"HLOCHECK_SAVED_TUNING": f"{self.path} {zlib.crc32(self.contents)}"}

    def target(self, wanted: str | None) -> tuple[str, str] | None:
        """The name and spec of the card that saved the results. XLA ignores them on any other.

        It is None where the spec must come from elsewhere: for a folder, or a spec file.
        """
        named = CARDS.get((wanted or "").upper().replace(" ", ""))
        if not self.contents or (wanted and not named):
            return None
        keys = sorted(set(_DEVICE.findall(self.contents)))
        if named:
            keys = [key for key in keys if (int(key[0]), int(key[1])) == named.capability]
        if len(keys) != 1:
            problem = f"{len(keys)} kinds of card" if keys else f"no card like the {wanted}"
            raise InputError(f"{self.path} holds results for {problem}")
        major, minor, cores, ghz, bandwidth, cache, dnn = (x.decode() for x in keys[0])
        capability = int(major), int(minor)
        like = next((x for x in CARDS.values() if x.capability == capability), None)
        # The key lacks the limits on threads and shared memory, so they come from a similar card.
        like = like or CARDS[{8: "L4", 9: "H100", 10: "B200"}.get(capability[0], "RTX5090")]
        card = like._replace(
            capability=capability,
            multiprocessors=int(cores),
            ghz=float(ghz),
            gigabytes_per_second=int(bandwidth),
            l2_mib=float(cache),
            cudnn=dnn or like.cudnn,
        )
        name = f"the sm_{major}{minor} card of {self.path.name}"
        return name, card_spec(f"sm_{major}{minor}", card)
