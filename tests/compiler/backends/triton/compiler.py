"""Compile generated modules with the real Triton compiler, which needs no GPU."""

import contextlib
import os
import pathlib
import re
import subprocess
import tempfile
from unittest import mock

import jax
import triton
from jax_triton import triton_lib
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

import jaxext as jx
from jaxext._compiler.backends.triton import launch
from jaxext._compiler.backends.triton.module import COMPILER_OPTIONS

#: Each target, and the bytes of shared memory that it lets a program have.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}


@contextlib.contextmanager
def recording():
    """Collect the modules that are launched meanwhile."""
    found, run = [], launch.run

    def spy(kernel, module, arrays):
        found.append(module)
        return run(kernel, module, arrays)

    with mock.patch.object(launch, "run", spy):
        yield found


def modules(fn, *args):
    """The distinct modules that a function launches."""
    with jx.use_backend("triton"), recording() as found:
        jax.jit(lambda *args: fn(*args)).lower(*args)
    return list({module.text: module for module in found}.values())


def build(module, name):
    """The binary and the assembly for a target, with the signature that `jax-triton` would use."""
    target, shared = TARGETS[name]
    names = triton_lib._JAX_TO_TRITON_TYPE_MAP
    signature = {p.name: f"*{names[p.storage.cell]}" for p in module.parameters}
    aligned = {(k,): [["tt.divisibility", 16]] for k in range(len(signature))}
    source = ASTSource(launch.load(module.text, module.entry), signature, attrs=aligned)
    compiled = triton.compile(source, target, {**COMPILER_OPTIONS, **module.options})
    assert compiled.metadata.shared <= shared, f"{module.entry} cannot launch on {name}"
    binary, text = ("cubin", "ptx") if target.backend == "cuda" else ("hsaco", "amdgcn")
    assert compiled.asm[binary].startswith(b"\x7fELF")
    return compiled.asm[text]


def resources(ptx):
    """The registers of a thread, and the bytes that it spills, as `ptxas` counts them."""
    with tempfile.TemporaryDirectory() as folder:
        source = pathlib.Path(folder, "kernel.ptx")
        source.write_text(ptx)
        chip = re.search(r"^\.target (\w+)", ptx, re.MULTILINE)[1]
        command = [get_ptxas(90).path, "-v", "--fmad=false", f"-arch={chip}", source]
        log = subprocess.run([*command, "-o", os.devnull], capture_output=True, check=True).stderr
    return [int(re.search(rb"(\d+) " + what, log)[1]) for what in (b"registers", b"bytes spill")]
