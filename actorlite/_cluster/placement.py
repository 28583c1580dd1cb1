"""Who has which share of a host's CPUs and GPUs. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from actorlite._errors import PlacementError
from actorlite._wire.messages import Gpu

# Shares are whole numbers of these, rounded down, so that ten of 0.1 or three of 1/3 fit one GPU
# and giving them back restores it exactly.
_WHOLE = 10**9


def _units(amount: float) -> int:
    return max(int(amount * _WHOLE), 1) if amount else 0


class Share(NamedTuple):
    cpu_units: int
    gpus: tuple[Gpu, ...]
    units_per_gpu: int


class Ledger:
    def __init__(self, cpus: int) -> None:
        self._cpus = cpus
        self._free_cpus = cpus * _WHOLE
        self._free_gpus: dict[Gpu, int] = {}
        self._gpu_remark = ""

    def set_gpus(self, gpus: Sequence[Gpu], remark: str = "") -> None:
        """Once, before any GPU is asked for. `remark` goes in errors."""
        self._free_gpus = dict.fromkeys(gpus, _WHOLE)
        self._gpu_remark = remark

    def check(self, name: str, cpus: float, gpus: float) -> None:
        """Raise PlacementError if this would not fit even an empty host."""
        if gpus > len(self._free_gpus):
            short = f"gpus={gpus:g}, and this host has {len(self._free_gpus)}{self._gpu_remark}"
        elif cpus > self._cpus:
            short = f"cpus={cpus:g}, and this process may use {self._cpus}"
        else:
            return
        raise PlacementError(f"{name} asks for {short}. Ask for less, or run where there is more.")

    def take(self, cpus: float, gpus: float) -> Share | None:
        """Reserve a share, if it is free now. A fraction goes to the fullest GPU that has room."""
        cpu_units, per_gpu = _units(cpus), _units(min(gpus, 1))
        count = int(gpus) if gpus >= 1 else int(gpus > 0)
        roomy = [gpu for gpu, free in self._free_gpus.items() if free >= per_gpu]
        if cpu_units > self._free_cpus or len(roomy) < count:
            return None
        roomy.sort(key=self._free_gpus.__getitem__)
        share = Share(cpu_units, tuple(roomy[:count]), per_gpu)
        self._adjust(share, -1)
        return share

    def give_back(self, share: Share) -> None:
        self._adjust(share, +1)

    def describe_free(self) -> str:
        gpus = ", ".join(f"{free / _WHOLE:.3g}" for free in self._free_gpus.values())
        return f"cpus={self._free_cpus / _WHOLE:.3g}" + (f", gpus=[{gpus}]" if gpus else "")

    def _adjust(self, share: Share, sign: int) -> None:
        self._free_cpus += sign * share.cpu_units
        for gpu in share.gpus:
            self._free_gpus[gpu] += sign * share.units_per_gpu
