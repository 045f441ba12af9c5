"""What is detected of the host: only the instructions, cores and caches that it may use."""

import re
import struct
import sys

import llvmlite.binding as llvm
import pytest

from jaxext._compiler import hardware, machine
from jaxext._compiler.backends.cpu.native.llvm import optimize

#: Each function tempts LLVM with an optional instruction.
MODULE = """
define <8 x i64> @product(<8 x i64> %a, <8 x i64> %b) {
  %c = mul <8 x i64> %a, %b
  ret <8 x i64> %c
}
define <4 x i32> @quotient(<4 x i32> %a, <4 x i32> %b) {
  %c = sdiv <4 x i32> %a, %b
  ret <4 x i32> %c
}
define <4 x i32> @mix(<4 x i32> %a, <4 x i32> %b, <4 x i32> %c) {
  %d = xor <4 x i32> %a, %b
  %e = xor <4 x i32> %d, %c
  ret <4 x i32> %e
}
define <8 x half> @halves(<8 x half> %a, <8 x half> %b) {
  %c = fadd <8 x half> %a, %b
  ret <8 x half> %c
}
define i64 @count(ptr %p) {
  %old = atomicrmw add ptr %p, i64 1 monotonic
  ret i64 %old
}
"""
ARM, X86 = "aarch64-unknown-linux-gnu", "x86_64-unknown-linux-gnu"
SCALABLE = r"\b[zp]\d+[./]|smstart"
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has quotas")


def assembly(processor):
    with optimize(MODULE, processor) as (module, emitter):
        return emitter.emit_assembly(module)


@pytest.mark.parametrize(
    "triple, cpu, flags, hidden, kept",
    [
        (ARM, "generic", "+neon,+sme,+sve2,+lse", SCALABLE, "ldadd"),
        (ARM, "neoverse-v2", "+neon,+lse", SCALABLE, "ldadd"),
        (ARM, "neoverse-v1", "+neon", r"eor3|ldadd|fadd\s+v\d+\.8h", r"eor\s+v"),
        (X86, "skylake-avx512", "+avx,+avx2,+fma,+f16c,-avx512f,+avx512vl", "zmm|vpternlog", "ymm"),
        (X86, "znver3", "+avx,-avx2,+vaes", "vpmuludq.*ymm", "vpmuludq"),
        (X86, "skylake-avx512", "", "[yz]mm", "xmm"),
    ],
)
def test_hidden_instructions_are_not_used(triple, cpu, flags, hidden, kept, monkeypatch, capfd):
    features = llvm.FeatureMap({x[1:]: x[0] == "+" for x in flags.split(",") if x})
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: cpu)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    assert re.search(hidden, assembly(machine.Machine(triple, cpu, flags)))
    found = assembly(machine.detect.__wrapped__())
    assert re.search(kept, found) and not re.search(hidden, found)
    assert not capfd.readouterr().err  # LLVM complains there of a feature that it does not know.


def test_this_processor_keeps_what_it_reports():
    reported = llvm.get_host_cpu_features()
    for name in "avx", "avx2", "avx512f", "f16c", "neon":
        assert machine.host().has(name) == reported.get(name, False)


@linux
@pytest.mark.parametrize(
    "files, expected",
    [
        ({"cpu.max": "max 100000\n"}, []),
        ({"cpu.max": "250000 100000\n", "pod/job/cpu.max": "800000 100000\n"}, [8, 2.5]),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/cpu.cfs_period_us": "1000\n"}, []),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "500\n", "cpu,cpuacct/cpu.cfs_period_us": "1000"}, [0.5]),
    ],
)
def test_the_quota_of_a_container(tmp_path, files, expected):
    assert not list(hardware.quotas(tmp_path))
    groups = "4:memory:/pod/job\n\nodd\n3:cpu,cpuacct:/pod/job\n0::/pod/job\n"
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(hardware.quotas(tmp_path)) == expected


@linux
def test_threads_follow_the_pool_and_the_quota(monkeypatch):
    threads = hardware.usable_cores
    monkeypatch.delenv("PJRT_NPROC", raising=False)
    monkeypatch.delenv("NPROC", raising=False)
    monkeypatch.setattr(hardware, "quotas", lambda: [0.5])
    assert threads() == 1
    monkeypatch.setenv("NPROC", "5")
    assert threads() == 5
    monkeypatch.setenv("PJRT_NPROC", "3")
    assert threads() == 3


def test_the_caches_of_a_core_in_a_cluster(tmp_path):
    assert hardware.linux_caches(tmp_path) == {}
    processor = tmp_path / "sys/devices/system/cpu/cpu0"
    (processor / "topology").mkdir(parents=True)
    (processor / "topology/thread_siblings_list").write_text("0,8\n")
    caches = [
        ("Data", 1, "48K", 128, "0,8"),
        ("Instruction", 1, "64K", 128, "0,8"),
        ("Unified", 2, "4096K", 128, "0-3,8-11"),
        ("Unified", 3, "unknown", 128, "0-15"),
    ]
    for k, cache in enumerate(caches):
        (folder := processor / f"cache/index{k}").mkdir(parents=True)
        names = "type", "level", "size", "coherency_line_size", "shared_cpu_list"
        for name, text in zip(names, cache, strict=True):
            (folder / name).write_text(f"{text}\n")
    expected = {"l1_bytes": 48 * 2**10, "l2_bytes": 2**20, "line_bytes": 128}
    assert hardware.linux_caches(tmp_path) == expected


def settings(**values):
    def encode(x):
        return x.encode() + b"\0" if isinstance(x, str) else x.to_bytes(8, "little")

    known = {f"hw.{name.replace('_', '.')}": encode(x) for name, x in values.items()}
    return lambda name: known.get(name, b"")


def test_a_mac_with_two_kinds_of_core():
    m1 = settings(
        nperflevels=2,
        cachelinesize=128,
        l1dcachesize=2**16,
        perflevel0_name="Performance",
        perflevel0_logicalcpu=4,
        perflevel0_physicalcpu=4,
        perflevel0_l1dcachesize=2**17,
        perflevel0_l2cachesize=12 * 2**20,
        perflevel0_cpusperl2=4,
        perflevel1_name="Efficiency",
        perflevel1_logicalcpu=4,
    )
    assert hardware.macos_cores(m1) == 4
    expected = {"l1_bytes": 2**17, "l2_bytes": 3 * 2**20, "l3_bytes": 0, "line_bytes": 128}
    assert hardware.macos_caches(m1) == expected


def test_a_mac_that_names_no_levels():
    old = settings(cachelinesize=64, l1dcachesize=2**15, l2cachesize=2**18, l3cachesize=2**23)
    assert hardware.macos_cores(old) == 0
    expected = {"l1_bytes": 2**15, "l2_bytes": 2**18, "l3_bytes": 2**23, "line_bytes": 64}
    assert hardware.macos_caches(old) == expected


def test_the_caches_that_windows_lists():
    def cache(mask, level, nbytes, kind):
        return struct.pack("<QQBBHIQ", mask, 2, level, 8, 64, nbytes, kind)

    core = struct.pack("<QQ16x", 0b11, 0)
    records = [core, cache(0b11, 1, 2**15, 2), cache(0b11, 1, 2**16, 1), cache(0b1100, 1, 99, 2)]
    records += [cache(0xFF, 2, 2**22, 0), cache(0xFFFF, 3, 2**24, 0)]
    expected = {"l1_bytes": 2**15, "l2_bytes": 2**20, "l3_bytes": 2**24, "line_bytes": 64}
    assert hardware.windows_caches(b"".join(records)) == expected
    assert hardware.windows_caches(b"") == {}


def test_the_host_has_its_cores_without_llvm(monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    monkeypatch.setenv("PJRT_NPROC", "3")
    found = machine.detect.__wrapped__()
    assert (found.cores, found.features) == (3, machine.GENERIC.features)
