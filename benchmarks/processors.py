"""Compile the benchmarks for other processors, and read their inner loops with `llvm-mca`.

    python benchmarks/processors.py [--mca PATH] [--show] [name ...]

Nothing runs. A loop counts if it is innermost and has vector arithmetic. `llvm-mca` simulates a
core with no cache misses, so its cycles compare loops, and are no times.
"""

import argparse
import dataclasses
import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import jax
import plain_code
from timing import table
from workloads import WORKLOADS

import jaxext as jx
from jaxext._compiler.backends.cpu.native import jit
from jaxext._compiler.backends.cpu.native.llvm import optimize
from jaxext._compiler.machine import Machine, substitute

PROCESSORS = {
    "Apple M1": Machine(
        *("arm64-apple-darwin23", "apple-m1", "+neon", 4, 2**17, 3 * 2**20),
        line_bytes=128,
        page_bytes=2**14,
    ),
    "Neoverse V2": Machine("aarch64-unknown-linux-gnu", "neoverse-v2", "+neon,-sve", 4, 2**16),
    "Zen 3, AVX2": Machine("x86_64-pc-linux-gnu", "znver3", "+avx,+avx2,+f16c,+fma", 4),
}
_BRANCH = re.compile(r"\s(?:j(?!mp)\w+|b\.\w+|[ct]bn?z)\s.*?(\.?LBB\w+)")
_ARITHMETIC = re.compile(r"\sf(add|sub|mul|ml[as]|div|m[ai][xn])\b.*\.[24][sd]|\sv\w+p[sd]\s.*ymm")
#: A vector register goes to the stack. A reload is cheap, and x86 folds it into arithmetic.
_SPILL = re.compile(r"\sst[rp]\s+q.*\[(sp|x29)|\svmov\w+\s+%ymm\d+, .*\(%r[sb]p\)")
_LANE = re.compile(
    r"\s(ld1|st1)(\.\w+)?\s+\{.*\}\[\d|\s(u?mov|ins)(\.\w+)?\s.*\[\d+\]"
    r"|\sv(pinsr|pextr|insertps|extractps)"
)


@dataclasses.dataclass
class Loop:
    lines: list[str]

    def share(self, pattern: re.Pattern[str]) -> float:
        return sum(bool(pattern.search(line)) for line in self.lines) / len(self.lines)

    def cycles(self, machine: Machine, mca: str) -> float:
        command = [mca, f"-mtriple={machine.triple}", f"-mcpu={machine.cpu}", "-iterations=100"]
        text = re.sub(r"\.?[Ll](BB|CPI)\w+", "elsewhere", "\n".join(self.lines))
        report = subprocess.run(
            command, input=text, text=True, capture_output=True, check=True
        ).stdout
        return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / 100


def inner_loops(assembly: str) -> Iterator[Loop]:
    """A loop ends in a conditional branch to an earlier label."""
    lines, labels, last_end = assembly.splitlines(), {}, -1
    for k, line in enumerate(lines):
        if line.endswith(":"):
            labels[line[:-1]] = k
        elif (branch := _BRANCH.search(line)) and (start := labels.get(branch[1], -1)) > last_end:
            last_end = k
            loop = Loop([x for x in lines[start : k + 1] if re.match(r"\s+\w", x)])
            if loop.share(_ARITHMETIC) and not any(
                re.match(r"\s(bl|call|ret)", x) for x in loop.lines
            ):
                yield loop


def loops_of(fn: Callable, args: Sequence[object], machine: Machine) -> list[Loop]:
    modules: dict[str, None] = {}
    jax.clear_caches()
    jit.start()
    with (
        substitute(machine),
        mock.patch.object(jit, "build", lambda *texts: modules.update(dict.fromkeys(texts)) or ""),
    ):
        jax.jit(fn).lower(*args)
    found = []
    for text in modules:
        with optimize(text, machine) as (module, target):
            found += inner_loops(target.emit_assembly(module))
    return found


def programs() -> dict[str, Callable[[], tuple[Callable, Sequence[object]]]]:
    def kernel(name: str) -> tuple[Callable, Sequence[object]]:
        workload = WORKLOADS[name][0]()
        return workload.kernel, workload.args

    def fused(make: Callable) -> tuple[Callable, Sequence[object]]:
        fn, args, *_ = make()
        return jx.fuse(fn), args

    found = {name: lambda name=name: kernel(name) for name in WORKLOADS}
    return found | {make.__name__: lambda make=make: fused(make) for make in plain_code.LOOPS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the programs to compile")
    parser.add_argument("--mca", default="llvm-mca", help="version 16 or later knows all three")
    parser.add_argument("--show", action="store_true", help="print the longest loops")
    options = parser.parse_args()
    rows = []
    for name, make in programs().items():
        if options.names and name not in options.names:
            continue
        program, cells = make(), []
        for machine in PROCESSORS.values():
            if not (loops := loops_of(*program, machine)):
                cells.append("")
                continue
            loop = max(loops, key=lambda x: len(x.lines) * x.share(_ARITHMETIC))
            rate = len(loop.lines) / loop.cycles(machine, options.mca)
            cells.append(
                f"{len(loop.lines)}, {rate:.1f}, {loop.share(_SPILL):.0%}, {loop.share(_LANE):.0%}"
            )
            if options.show:
                print(f"{name} on {machine.cpu}", *loop.lines, sep="\n")
        rows.append([f"`{name}`", *cells])
    title = "The loop with most arithmetic: instructions, those per cycle, spills, and lane moves"
    table(title, ["Program", *PROCESSORS], rows)


if __name__ == "__main__":
    main()
