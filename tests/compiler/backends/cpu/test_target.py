"""Code holds no instruction that the system hides, whatever the processor's name implies."""

import re

import llvmlite.binding as llvm
import pytest

from jaxext._compiler.backends.cpu import target
from jaxext._compiler.backends.cpu.native import jit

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


def assembly(processor):
    module, machine = jit.optimize(MODULE, processor)
    return machine.emit_assembly(module)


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
    assert re.search(hidden, assembly(target.Processor(triple, cpu, flags)))
    found = assembly(target.host.__wrapped__())
    assert re.search(kept, found) and not re.search(hidden, found)
    assert not capfd.readouterr().err  # LLVM complains there of a feature that it does not know.


def test_this_processor_keeps_what_it_reports():
    reported = llvm.get_host_cpu_features()
    for name in "avx", "avx2", "avx512f", "f16c", "neon":
        assert target.host().has(name) == reported.get(name, False)
