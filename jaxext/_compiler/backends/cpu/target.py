"""The processor that code is generated for."""

import dataclasses
import functools
import os

import llvmlite.binding as llvm


@dataclasses.dataclass(frozen=True)
class Target:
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

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(cpu=self.cpu, features=self.features, opt=2, jit=True)


@functools.cache
def host() -> Target:
    return Target(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )


def threads() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
