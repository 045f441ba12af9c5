"""Ask Linux, macOS or Windows for the cores that this process may use, and for their caches."""

import contextlib
import ctypes
import math
import os
import re
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

#: Gives the bytes of one of macOS's settings, which are empty if it has no such setting.
Sysctl = Callable[[str], bytes]
#: `SYSTEM_LOGICAL_PROCESSOR_INFORMATION`: a mask of processors and a relation, and then for a cache
#: its level, associativity, line, size and type.
_WINDOWS_RECORD = struct.Struct("<QI4xBBHII4x")
_CORE, _CACHE, _INSTRUCTIONS = 0, 2, 1


def _count_processors(listed: str) -> int:
    """The length of a list of Linux's, such as `0-3,8`."""
    ranges = [part.split("-") for part in listed.split(",")]
    return sum(int(ends[-1]) - int(ends[0]) + 1 for ends in ranges)


def linux_caches(root: Path = Path("/")) -> dict[str, int]:
    """It asks about the first processor, and not the current one, so that every run gets the same
    answer on a chip with two kinds of core."""
    processor, found = root / "sys/devices/system/cpu/cpu0", {}
    for folder in sorted(processor.glob("cache/index*")):
        with contextlib.suppress(OSError, ValueError):
            names = "type", "level", "size", "coherency_line_size", "shared_cpu_list"
            kind, level, size, line, users = ((folder / x).read_text().strip() for x in names)
            if kind == "Instruction" or level not in ("1", "2", "3"):
                continue
            nbytes = int(size.removesuffix("K")) * 2**10
            if level == "2":  # Small cores come in clusters. The threads of one core count once.
                siblings = (processor / "topology/thread_siblings_list").read_text()
                nbytes //= max(_count_processors(users) // _count_processors(siblings), 1)
            found |= {f"l{level}_bytes": nbytes, "line_bytes": int(line)}
    return found


def quotas(root: Path = Path("/")) -> Iterator[float]:
    """The processors' worth of time that each control group around this process allows."""
    groups = ""
    with contextlib.suppress(OSError):  # The name of a group may be any bytes.
        groups = os.fsdecode((root / "proc/self/cgroup").read_bytes())
    for controllers, name in re.findall(r"^\d+:([^:\n]*):(.*)$", groups, re.MULTILINE):
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = PurePosixPath(name.lstrip("/"))
        for group in own, *own.parents:  # A container sees its own group as the root.
            folder = root / "sys/fs/cgroup" / controllers / group
            with contextlib.suppress(OSError, ValueError):  # No limit is "max", or -1.
                time, period = map(int, " ".join((folder / x).read_text() for x in files).split())
                if time > 0 and period > 0:
                    yield time / period


def _sysctl(name: str) -> bytes:
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    ask = ctypes.CDLL(None).sysctlbyname
    failed = ask(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _number(sysctl: Sysctl, name: str) -> int:
    return int.from_bytes(sysctl(name), "little")


def macos_caches(sysctl: Sysctl = _sysctl) -> dict[str, int]:
    """Those of the fastest cores. The names without a level describe the slowest."""
    prefix = "hw.perflevel0" if _number(sysctl, "hw.nperflevels") else "hw"
    names = {"l1_bytes": "l1dcachesize", "l2_bytes": "l2cachesize", "l3_bytes": "l3cachesize"}
    found = {field: _number(sysctl, f"{prefix}.{name}") for field, name in names.items()}
    threads, cores = (_number(sysctl, f"{prefix}.{x}") or 1 for x in ("logicalcpu", "physicalcpu"))
    found["l2_bytes"] //= max(_number(sysctl, f"{prefix}.cpusperl2") * cores // threads, 1)
    return found | {"line_bytes": _number(sysctl, "hw.cachelinesize")}


def macos_cores(sysctl: Sysctl = _sysctl) -> int:
    """All but the efficiency cores, for whose equal parts of a kernel the others would wait."""
    levels = [f"hw.perflevel{k}" for k in range(_number(sysctl, "hw.nperflevels"))]
    fast = (x for x in levels if not sysctl(f"{x}.name").startswith(b"Efficiency"))
    return sum(_number(sysctl, f"{x}.logicalcpu") for x in fast)


def _windows_records() -> bytes:
    assert sys.platform == "win32"
    records, size = ctypes.create_string_buffer(2**16), ctypes.c_uint32(2**16)
    ask = ctypes.WinDLL("kernel32").GetLogicalProcessorInformation
    return records.raw[: size.value] if ask(records, ctypes.byref(size)) else b""


def windows_caches(records: bytes) -> dict[str, int]:
    """Those of the first processor."""
    own = [x for x in _WINDOWS_RECORD.iter_unpack(records) if x[0] & 1]
    siblings = max((mask.bit_count() for mask, relation, *_ in own if relation == _CORE), default=1)
    found = {}
    for mask, relation, level, _, line, nbytes, kind in own:
        if relation == _CACHE and kind != _INSTRUCTIONS and level in (1, 2, 3):
            cores = max(mask.bit_count() // siblings, 1) if level == 2 else 1
            found |= {f"l{level}_bytes": nbytes // cores, "line_bytes": line}
    return found


def caches() -> dict[str, int]:
    """The fields of `Machine` that the system tells."""
    if sys.platform == "win32":
        found = windows_caches(_windows_records())
    else:
        found = macos_caches() if sys.platform == "darwin" else linux_caches()
    return {name: size for name, size in found.items() if size > 0}


def usable_cores() -> int:
    """The size of XLA's pool, found as XLA finds it, within a container's quota."""
    for name in "PJRT_NPROC", "NPROC":
        if (value := os.environ.get(name, "").strip()).isdecimal():
            return max(int(value), 1)
    if sys.platform == "linux":
        return min([len(os.sched_getaffinity(0)), *map(math.ceil, quotas())])
    return (sys.platform == "darwin" and macos_cores()) or os.cpu_count() or 1
