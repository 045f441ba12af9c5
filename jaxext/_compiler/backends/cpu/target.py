"""The processor that code is generated for."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `threads` must work where LLVM is missing.
    import llvmlite.binding as llvm


@dataclasses.dataclass(frozen=True)
class Processor:
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def register_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    @property
    def lanes(self) -> int:
        """The elements in one vector. Narrow registers go in pairs."""
        return max(self.register_bytes // 4, 8)

    def masks_cheaply(self, itemsize: int, writes: bool) -> bool:
        """Whether a masked access is about as fast as a plain one. AMD's AVX2 stores are not, and
        where there is no instruction, LLVM goes lane by lane."""
        return self.has("avx512f") or (self.has("avx") and itemsize >= 4 and not writes)

    def machine(self) -> "llvm.TargetMachine":
        import llvmlite.binding as llvm

        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(cpu=self.cpu, features=self.features, opt=2, jit=True)


#: Optional parts of ARM that LLVM uses unasked, and that it infers from a processor's name.
_OPTIONAL_ON_ARM = (
    *("aes", "bf16", "complxnum", "crc", "cssc", "dotprod", "flagm", "fp16fml", "fptoint"),
    *("fullfp16", "i8mm", "jsconv", "lse", "mops", "rcpc", "rcpc-immo", "rdm", "sha2", "sha3"),
)
#: For the features of x86 that jaxext itself asks about, those without which LLVM drops each.
_NEEDS = {"avx2": ("avx",), "fma": ("avx",), "f16c": ("avx",), "avx512f": ("avx2", "fma", "f16c")}


def _usable(triple: str, cpu: str, reported: Mapping[str, bool]) -> Processor:
    """A processor with only the instructions that the system lets a program use.

    The name implies all that the chip has, but a kernel or a virtual machine may hide some of it.
    """
    features = dict(reported)
    if triple.startswith(("aarch64", "arm64")):
        # The code has vectors of fixed length, so it has no need of scalable ones. Systems hide
        # them often, and some list `sve2` although only a matrix unit's mode can run it.
        scalable = [name for name in features if "sve" in name or "sme" in name]
        features |= dict.fromkeys(["sve", "sve2", "sme", *scalable], False)
        if "linux" in triple:  # It lists only what is there. macOS lists nothing, and hides none.
            features = dict.fromkeys(_OPTIONAL_ON_ARM, False) | features
    elif triple.startswith("x86_64"):  # LLVM reports each feature, on or off, if it can ask.
        cpu = cpu if features else "x86-64"
        for name, needs in _NEEDS.items():
            features[name] = all(features.get(x, False) for x in (name, *needs))
    # LLVM reads the list in order. A plus also turns on what the feature needs, and a minus turns
    # off what needs it, so the minuses go last.
    flags = sorted(f"{'+' if is_on else '-'}{name}" for name, is_on in features.items())
    return Processor(triple, cpu, ",".join(flags))


@functools.cache
def host() -> Processor:
    import llvmlite.binding as llvm

    return _usable(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    )


def quotas(root: Path = Path("/")) -> Iterator[float]:
    """The processors' worth of time that each control group around this process allows."""
    groups = []
    with contextlib.suppress(OSError):
        groups = [
            line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()
        ]
    for _, controllers, name in groups:
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = PurePosixPath(name.lstrip("/"))
        for group in own, *own.parents:  # A container sees its own group as the root.
            folder = root / "sys/fs/cgroup" / controllers / group
            with contextlib.suppress(OSError, ValueError):  # No limit is "max", or -1.
                time, period = map(int, " ".join((folder / x).read_text() for x in files).split())
                if time > 0:
                    yield time / period


@functools.cache
def threads() -> int:
    """The size of XLA's pool, found as XLA finds it, within a container's quota."""
    for name in "PJRT_NPROC", "NPROC":
        if (value := os.environ.get(name, "").strip()).isdecimal():
            return max(int(value), 1)
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min([cores, *map(math.ceil, quotas())])
