"""The machine that CPU code is planned and generated for.

`host()` is the one that this process runs on. `GENERIC` stands in wherever a choice must not depend
on it: in derivatives, which come before the platform is known, and in all code for accelerators
or for `jax.export`.
"""

import contextlib
import contextvars
import dataclasses
import functools
import mmap
from collections.abc import Iterator, Mapping

from jaxext._compiler import hardware


@dataclasses.dataclass(frozen=True)
class Machine:
    """The defaults are those of a common server, and hold where the system does not say.

    Attributes:
        triple, cpu, features: The processor, in LLVM's terms.
        cores: The threads of XLA's pool.
        l1_bytes: The first level of the data cache of one core.
        l2_bytes: One core's part of the second level.
        l3_bytes: The third level, which cores have in common.
    """

    triple: str
    cpu: str
    features: str
    cores: int = 8
    l1_bytes: int = 2**15
    l2_bytes: int = 2**20
    l3_bytes: int = 2**25
    line_bytes: int = 64
    page_bytes: int = 2**12

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self._flags

    @functools.cached_property
    def _flags(self) -> frozenset[str]:
        return frozenset(self.features.split(","))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_fma(self) -> bool:
        """Whether one instruction multiplies and adds with one rounding."""
        return self.is_arm or self.has("fma")

    @property
    def is_linux(self) -> bool:
        return "linux" in self.triple

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @functools.cached_property
    def register_bytes(self) -> int:
        if self.has("avx512f"):
            return 64
        return 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    @functools.cached_property
    def lanes(self) -> int:
        """The elements in one vector. Narrow registers go in pairs."""
        return max(self.register_bytes // 4, 8)

    @property
    def huge_page_bytes(self) -> int:
        """What one page of the page table maps, with eight bytes for each entry."""
        return self.page_bytes**2 // 8

    @property
    def gathers_cheaply(self) -> bool:
        """AVX2 has an instruction for it too. There and on AMD, plain loads are often faster."""
        return self.has("avx512f") and not self.cpu.startswith("znver")

    def masks_cheaply(self, itemsize: int, writes: bool) -> bool:
        """Whether a masked access is about as fast as a plain one. AMD's AVX2 stores are not, and
        where there is no instruction, LLVM goes lane by lane."""
        return self.has("avx512f") or (self.has("avx") and itemsize >= 4 and not writes)


GENERIC = Machine("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx,+avx2,+avx512f,+f16c,+fma")

#: Optional parts of ARM that LLVM uses unasked, and that it infers from a processor's name.
_OPTIONAL_ON_ARM = (
    *("aes", "bf16", "complxnum", "crc", "cssc", "dotprod", "flagm", "fp16fml", "fptoint"),
    *("fullfp16", "i8mm", "jsconv", "lse", "mops", "rcpc", "rcpc-immo", "rdm", "sha2", "sha3"),
)
#: For the features of x86 that jaxext itself asks about, those without which LLVM drops each.
_NEEDS = {"avx2": ("avx",), "fma": ("avx",), "f16c": ("avx",), "avx512f": ("avx2", "fma", "f16c")}


def _usable(triple: str, cpu: str, reported: Mapping[str, bool]) -> Machine:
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
    return Machine(triple, cpu, ",".join(flags))


def _processor() -> Machine:
    try:
        import llvmlite.binding as llvm
    except Exception:  # A broken installation fails in many ways. No code is generated then.
        return GENERIC
    return _usable(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    )


@functools.cache
def detect() -> Machine:
    return dataclasses.replace(
        _processor(), cores=hardware.usable_cores(), page_bytes=mmap.PAGESIZE, **hardware.caches()
    )


_substitutes: list[Machine] = []
_devices = contextvars.ContextVar("devices", default=1)


def host() -> Machine:
    """The machine that this process runs on, with one device's part of the cores."""
    found = _substitutes[-1] if _substitutes else detect()
    if (devices := _devices.get()) > 1:
        return dataclasses.replace(found, cores=max(found.cores // devices, 1))
    return found


@contextlib.contextmanager
def shared_among(devices: int) -> Iterator[None]:
    """In this thread, compile for one of so many CPU devices that run at once."""
    token = _devices.set(max(devices, _devices.get()))
    try:
        yield
    finally:
        _devices.reset(token)


@contextlib.contextmanager
def substitute(machine: Machine) -> Iterator[None]:
    """Make `host()` another machine, in every thread. JAX's own caches do not notice."""
    _substitutes.append(machine)
    try:
        yield
    finally:
        _substitutes.pop()
