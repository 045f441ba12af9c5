"""The real compiler makes a cubin or an hsaco of every kernel, within the GPU's shared memory."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxext as jx
from tests.compiler.backends import programs
from tests.compiler.backends.programs import spec, with_gradient
from tests.compiler.backends.triton.kernels import CASES
from tests.gpu.rivals import RIVALS

TARGETS = ["sm_80", "sm_90", "gfx942"]


@pytest.mark.parametrize("name", programs.OPS)
def test_ops_and_their_gradients(compiler, name):
    fn, args = programs.OPS[name]
    modules = compiler.modules(with_gradient(fn), *args)
    assert len(modules) >= (1 if name == "histogram" else 2)
    for module in modules:
        for target in TARGETS:
            compiler.build(module, target)


#: The buffers whose cells several programs add to.
SHARED = {
    "attention": "ct_k ct_v",
    "csr_matvec": "out ct_x",
    "embedding_bag": "ct_table",
    "gather_scatter": "out ct_x",
    "grouped_matmul": "ct_x ct_w",
    "histogram": "out",
    "layer_norm": "ct_scale ct_bias",
    "linear_cross_entropy": "ct_x ct_weight",
    "rms_norm": "ct_scale",
    "segment_max": "out ties_out",
    "segment_softmax": "out ct_totals",
    "segment_sum": "out",
    "selective_scan": "ct_a ct_b ct_c",
    "splat": "image",
}


@pytest.mark.parametrize("name", RIVALS)
def test_ops_at_the_size_of_a_model(compiler, name):
    fn, _, args = RIVALS[name]
    for module in compiler.modules(with_gradient(fn), *args):
        ptx = compiler.build(module, "sm_90")
        assert compiler.resources(ptx)[1] == 0, "it spills"
        assert module.launched >= 132
        atomics = set(re.findall(r"atomic_\w+\((\w+)_ptr", module.text))
        assert atomics <= set(SHARED.get(name.split()[0], "").split())
        if "tl.dot" in module.text:  # A loop's tape may lie in the workspace, but no operand.
            assert set(re.findall(r"(\w+)_ptr = workspace", module.text)) <= {"tape"}
            kinds = set(re.findall(r"mma\S*?\.(tf32|bf16)", ptx))
            assert kinds == {"bf16" if args[0].dtype == jnp.bfloat16 else "tf32"}
        assert ("tl.histogram" in module.text) == (name == "histogram")


def test_a_program_for_each_element_runs_in_vectors(compiler):
    @jx.kernel(out_shape=lambda x: x, grid=lambda x: x.shape[::-1])
    def double(x, out):
        at = jx.program_id(1), jx.program_id(0)
        out[at] = 2 * x[at]

    (module,) = compiler.modules(double, spec(1024, 4096))
    assert module.launched == 1024 * 4096 // 256
    assert "ld.global.v2" in compiler.build(module, "sm_90")


def test_fused_code(compiler):
    swing = jx.fuse(lambda x: jax.lax.fori_loop(0, 1000, lambda _, x: x - 1e-3 * jnp.sin(x), x))
    modules = compiler.modules(jax.grad(lambda x: swing(x).sum()), spec(2**16))
    assert modules
    for module in modules:
        assert 132 <= module.launched <= 2**16 // 32
        assert compiler.resources(compiler.build(module, "sm_90"))[1] == 0


def test_training_step(compiler):
    step, args = programs.training_step()
    modules = compiler.modules(step, *args)
    assert len(modules) >= 8  # Four kernels and their gradients.
    for module in modules:
        compiler.build(module, "sm_90")


@pytest.mark.parametrize("name", CASES)
def test_small_kernels(compiler, name):
    fn, args = CASES[name]
    with jax.enable_x64(name.endswith("64")):
        modules = compiler.modules(fn, *args)
    assert modules
    for module in modules:
        for target in TARGETS[1:]:
            compiler.build(module, target)


@pytest.mark.parametrize(
    ("target", "instruction"), [("sm_80", "mma.sync"), ("sm_90", "wgmma"), ("gfx942", "v_mfma")]
)
def test_narrow_products_use_the_matrix_units(compiler, target, instruction):
    args = [spec(256, 256, dtype=jnp.bfloat16)] * 2
    (module,) = compiler.modules(programs.matmul, *args)
    lines = [line for line in compiler.build(module, target).splitlines() if instruction in line]
    assert any("bf16" in line for line in lines)


def test_hints_reach_the_instructions(compiler):
    (module,) = compiler.modules(CASES["hints"][0], *CASES["hints"][1])
    ptx = compiler.build(module, "sm_80")
    for word in ("ld.global.cg", "ld.volatile", "evict_last", "st.global.L1::evict_first"):
        assert word in ptx
    assert ".reqntid 64" in ptx


def test_a_promise_of_alignment_gives_vector_loads(compiler):
    @jx.kernel(out_shape=lambda *_, **__: spec(1024), num_warps=1)
    def copy(x, start, out, *, step):
        window = jx.ds(jx.multiple_of(start[...], step), 1024)
        out[...] = x[window]

    for step in (1, 16):
        fn = lambda *args, step=step: copy(*args, step=step)
        (module,) = compiler.modules(fn, spec(4096), programs.ints())
        assert ("ld.global.v4" in compiler.build(module, "sm_80")) == (step == 16)


def test_a_carry_that_starts_as_another_is_carried(compiler):
    @jx.kernel(out_shape=lambda x: x)
    def fibonacci(x, out):
        start = x[...]
        out[...] = jax.lax.fori_loop(0, 1000, lambda _, c: (c[1], c[0] + c[1]), (start, start))[0]

    (module,) = compiler.modules(fibonacci, spec(4))
    assert "add.rn.f32" in compiler.build(module, "sm_80")  # Else the loop would be dead code.


def test_huge_grids_and_arrays(compiler):
    @jx.kernel(out_shape=lambda x: x, grid=lambda x: x.shape[:2])
    def double(x, out):
        at = jx.program_id(0), jx.program_id(1)
        out[at] = 2 * x[at]

    (module,) = compiler.modules(double, spec(70_000, 70_000, 4))
    assert module.launched * 1024 <= 2**31 and "tl.int64" in module.text
    for target in TARGETS[1:]:
        compiler.build(module, target)
