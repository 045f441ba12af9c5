"""Each pass on a small kernel. `expected/` shows the IR before and after."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from jaxext._compiler import pipeline
from jaxext._compiler.backends import debug, xla
from jaxext._compiler.backends.cpu import pipeline as cpu
from jaxext._compiler.backends.triton import pipeline as triton
from jaxext._compiler.ir.source import Unsupported
from tests.compiler.passes.samples import EXPECTED, SAMPLES, floats, import_kernel

PIPELINES = [x for module in (pipeline, cpu, triton, xla) for x in vars(module).values()]
PASSES = {x for found in PIPELINES for x in getattr(found, "passes", ())}
KEEP_VALUES = {x.__name__ for x in cpu.CPU_PROGRAMS.passes} - {"check_dtypes"}
KEEP_VALUES |= {"join_small_tiles", "skip_unchosen", "split_loops"}
KEEP_VALUES |= {"gather_programs", "poison_sums", "split_destinations", "update_plainly"}


def test_every_pass_has_a_sample():
    source = "".join(path.read_text() for path in Path(jx.__file__).parent.rglob("*.py"))
    names = set(re.findall(r"@compiler_pass\ndef (\w+)", source))
    assert names - {"check_dtypes"} == set(SAMPLES)


@pytest.mark.parametrize("name", SAMPLES)
def test_before_and_after(name):
    sample = SAMPLES[name]()
    assert sample.apply(sample.before) is not sample.before
    assert sample.text() == (EXPECTED / f"{name}.ir").read_text()


@pytest.mark.sampled
@pytest.mark.parametrize("name", sorted(KEEP_VALUES))
def test_the_values_stay(name):
    before, apply = SAMPLES[name]()
    after, (x,) = apply(before), before.inputs
    data = np.random.default_rng(0).normal(size=x.nbytes // 4).astype(np.float32)
    found = (
        debug.run_now(k, [data.view(k.inputs[0].dtype).reshape(k.inputs[0].shape)])[0]
        for k in (before, after)
    )
    np.testing.assert_allclose(*(np.ravel(y).view(np.float32) for y in found), 1e-5, 1e-5)


def copy(x, out):
    out[...] = x[...]


@pytest.mark.parametrize("step", sorted(PASSES, key=lambda x: x.__name__))
def test_a_pass_that_changes_nothing_returns_its_input(step):
    def clear(x, out):
        out[0] = 1.0

    body = clear if step is not triton.flatten_addresses else lambda x, out: None
    kernel = pipeline.SIMPLIFY(import_kernel(body, floats(4)))
    assert step(kernel) is kernel


def test_check_dtypes():
    kernel = import_kernel(copy, jax.ShapeDtypeStruct((4,), jnp.float8_e4m3fn))
    with pytest.raises(Unsupported, match="float8_e4m3fn"):
        pipeline.check_dtypes(kernel)


def test_the_dump(monkeypatch, tmp_path):
    before = SAMPLES["mem2reg"]().before
    monkeypatch.setenv("JAXEXT_DUMP_IR", str(tmp_path / "new"))
    pipeline.mem2reg(before)
    (path,) = (tmp_path / "new").iterdir()
    assert path.name.endswith("sample-mem2reg.ir")
    assert (EXPECTED / "mem2reg.ir").read_text().endswith(path.read_text())
    monkeypatch.setenv("JAXEXT_DUMP_IR", str(path))
    with pytest.raises(ValueError, match="JAXEXT_DUMP_IR"):
        pipeline.mem2reg(before)
