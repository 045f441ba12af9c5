"""The generated code for each kind of processor, and the layouts that it must get right."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from jaxext._compiler.backends.cpu.native.llvm import optimize
from jaxext._compiler.machine import Machine, host, substitute

TARGETS = {
    "avx512": (
        Machine("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f,+f16c"),
        r"vfmadd\w+ps.*zmm",
    ),
    "avx2": (
        Machine("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma,+f16c"),
        r"vfmadd\w+ps.*ymm",
    ),
    "windows": (
        Machine("x86_64-pc-windows-msvc", "haswell", "+avx,+avx2,+fma,+f16c"),
        r"vfmadd\w+ps.*ymm",
    ),
    "apple": (Machine("arm64-apple-darwin23", "apple-m1", "+neon"), r"fmla.*\.4s"),
    "neon": (Machine("aarch64-unknown-linux-gnu", "generic", "+neon"), r"fmla\s+v\d+\.4s"),
}
rng = np.random.default_rng(0)
rows = jx.BlockSpec((24, 40), lambda i: (i, 0))


def mixed_plain(x, w, ids):
    y = jnp.exp(x @ w.T / 40)
    return jnp.zeros((5, 37)).at[ids].add(y / y.sum(1, keepdims=True))


@jx.kernel(out_shape=jax.ShapeDtypeStruct((5, 37), np.float32), grid=3, in_specs=[rows, None, None])
def mixed(x, w, ids, out):
    row = jx.program_id(0) * 24 + jnp.arange(24)
    y = jnp.exp(jx.dot(x[...], w[...], trans_b=True) / 40)
    live = row < len(ids)
    jx.atomic_add(
        out, jx.load(ids, row, mask=live), y / y.sum(1, keepdims=True), mask=live[:, None]
    )


ARGS = (*(rng.normal(size=(n, 40)).astype(np.float32) for n in (61, 37)), rng.integers(0, 5, 61))


@pytest.mark.parametrize("name", TARGETS)
def test_compiles_to_vector_instructions(name):
    machine, instruction = TARGETS[name]
    with substitute(machine):
        text = mixed.source(*ARGS, backend="cpu")
    with optimize(text, machine) as (module, emitter):
        assembly = emitter.emit_assembly(module)
    assert re.search(instruction, assembly)
    assert not re.search(r"\bexpf\b|\block\b|ldaxr", assembly)
    assert ("zmm" in assembly) == (name == "avx512")


def test_narrower_registers_give_the_same_results(change_host):
    change_host(features=host().features.replace("+avx512", "-avx512"))
    jax.clear_caches()
    gradient = lambda fn: jax.jit(jax.value_and_grad(lambda *args: (fn(*args) ** 2).sum(), (0, 1)))
    with jx.use_backend("cpu"):
        found = gradient(mixed)(*ARGS)
    for x, y in zip(
        jax.tree.leaves(found), jax.tree.leaves(gradient(mixed_plain)(*ARGS)), strict=False
    ):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-6)


def test_runs_as_one_native_call():
    text = jax.jit(mixed).lower(*ARGS).as_text()
    assert re.findall(r"custom_call @(\w{7})", text) == ["jaxext_"]


def test_only_ragged_programs_have_masks_and_whole_outputs_are_not_cleared():
    @jx.kernel(out_shape=lambda x: x, grid=lambda x: jx.cdiv(len(x), 64))
    def double(x, out):
        lane = jx.program_id(0) * 64 + jnp.arange(64)
        jx.store(out, lane, 2 * jx.load(x, lane, mask=lane < len(x)), mask=lane < len(x))

    even, ragged = (double.source(jnp.ones(n), backend="cpu") for n in (640, 641))
    assert "masked" not in even and "masked" in ragged
    assert re.search(r"store <\d+ x float>", ragged)
    assert "memset" not in even + ragged
    np.testing.assert_array_equal(double(jnp.arange(641.0)), 2 * np.arange(641))


@pytest.mark.parametrize("shape", [(8, 8), (16, 33), (70, 9), (3, 17, 20), (50, 2)])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, bool])
def test_transposes_and_strides(shape, dtype):
    def moves(x):
        return x.mT, x[..., ::-1], x[..., ::2], x[..., ::-3], x[..., 1::5].mT

    @jx.kernel(out_shape=lambda x: jax.eval_shape(moves, x), backend="cpu")
    def move(x, *outs):
        for out, y in zip(outs, moves(x[...]), strict=False):
            out[...] = y

    x = rng.integers(0, 3, shape).astype(dtype)
    for found, expected in zip(move(x), moves(x), strict=False):
        np.testing.assert_array_equal(found, expected)


def test_neon_takes_no_mask_for_strides_or_gathers():
    @jx.kernel(out_shape=lambda x, ids: x[::3])
    def pick(x, ids, out):
        out[...] = x[::3] + jx.load(x, ids[...], mask=ids[...] > 0)

    neon, args = TARGETS["neon"][0], (np.ones(190, np.float32), np.ones(64, np.int32))
    with substitute(neon):
        text = pick.source(*args, backend="cpu")
    with optimize(text, neon) as (module, emitter):
        assert "masked.load" not in str(module)
        assembly = emitter.emit_assembly(module)
    assert "ld3" in assembly and not re.search(r"\btbn?z\b.*#[1-7],", assembly)


@pytest.mark.parametrize("length", [2, 3, 5, 8, 9, 21])
def test_strides_and_gathers_where_masks_are_costly(length, monkeypatch):
    monkeypatch.setattr(Machine, "masks_cheaply", lambda *_, **__: False)
    monkeypatch.setattr(Machine, "has", lambda self, name: name in ("avx", "fma", "f16c"))

    def picks(x, ids):
        spaced = [x[: 1 + k * (length + 7) : k] for k in (2, 3, 4)]
        return *spaced, x[-1 : -3 * length : -3], x.at[ids].get(mode="fill", fill_value=0)

    @jx.kernel(out_shape=lambda x, ids: jax.eval_shape(picks, x, ids), backend="cpu")
    def pick(x, ids, *outs):
        for out, y in zip(outs, picks(x[...], ids[...]), strict=True):
            out[...] = y

    args = np.arange(4 * length + 29, dtype=np.float32), rng.integers(0, 200, 20)
    for found, expected in zip(pick(*args), picks(*map(jnp.asarray, args)), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("page", [2**12, 2**14, 2**16])
def test_huge_pages_are_asked_for_in_whole_pages(page):
    fill = jx.kernel(
        lambda out: jx.store(out, jx.program_id(0), 1.0),
        out_shape=jax.ShapeDtypeStruct((2**28 + 5,), np.float32),
        grid=2**28 + 5,
    )
    with substitute(dataclasses.replace(TARGETS["neon"][0], page_bytes=page)):
        text = fill.source(backend="cpu")
    (length,) = re.findall(r"call i32 @madvise\(ptr \S+ i64 (\d+)", text)
    assert int(length) % page == 0 and f", {page - 1}\n" in text


@pytest.mark.parametrize("live", [0, 5, 37, 64])
def test_a_mask_that_is_full_in_some_vectors(live):
    def plain(x):
        return jnp.where(np.arange(64) < live, x * jnp.where(np.arange(64) < live, x, 0).sum(), 0)

    @jx.kernel(out_shape=lambda x: x, backend="cpu")
    def scaled(x, out):
        mask = jnp.arange(64) < live
        values = jx.load(x, ..., mask=mask)
        jx.store(out, ..., values * values.sum(), mask=mask)

    for dtype in (np.float32, np.float16):
        x = rng.integers(-1, 2, 64).astype(dtype)
        np.testing.assert_array_equal(scaled(x), plain(x))
        found, expected = (jax.vjp(fn, x)[1](x)[0] for fn in (scaled, plain))
        np.testing.assert_array_equal(found, expected)


def test_prefetching_past_the_end_of_wild_indices():
    x = np.arange(2**20, dtype=np.float32).reshape(-1, 64)
    src = np.array([3, 2**31 - 1, -(2**31), -1, 7] * 9, np.int32)
    dst = np.arange(len(src), dtype=np.int32)
    expected = jnp.asarray(x).at[src].get(mode="fill")
    np.testing.assert_array_equal(jx.ops.gather_scatter(x, src, dst)[: len(src)], expected)


@pytest.mark.parametrize("shape", [(256,), (32, 8), (8, 4, 8)])
def test_a_gather_prefetches_whatever_the_rank_of_its_indices(shape):
    @jx.kernel(
        out_shape=jax.ShapeDtypeStruct((*shape, 64), np.float32), grid=shape[0], backend="cpu"
    )
    def take(ids, table, out):
        out[jx.program_id(0)] = table[2 * ids[jx.program_id(0)] + 1]

    table = np.arange(2**20, dtype=np.float32).reshape(-1, 64)
    ids = rng.integers(0, len(table) // 2, shape, np.int32)
    assert "llvm.prefetch" in take.source(ids, table)
    np.testing.assert_array_equal(take(ids, table), table[2 * ids + 1])


def test_a_block_of_a_wide_array_prefetches_its_rows():
    @jx.kernel(out_shape=lambda x: x[:, :128], backend="cpu")
    def left(x, out):
        out[...] = x[:, :128]

    x = rng.standard_normal((300, 2048), np.float32)
    assert "llvm.prefetch" in left.source(x)
    np.testing.assert_array_equal(left(x), x[:, :128])


@pytest.mark.sampled
@pytest.mark.parametrize("batch", [(), (3,), (19,)])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(17, 33, 64), (64, 16, 19), (32, 32, 32), (128, 128, 256)]
)
def test_products_in_every_orientation(batch, m, k, n):
    def plain(a, b, at, bt):
        products = [x @ y for x in (a, at.mT) for y in (b, bt.mT)]
        return [p.mT for p in products[:3]], products[2:]

    @jx.kernel(out_shape=lambda *args: jax.eval_shape(plain, *args), backend="cpu")
    def multiply(a, b, at, bt, *outs):
        found = plain(a[...], b[...], at[...], bt[...])
        for out, x in zip(jax.tree.leaves(outs), jax.tree.leaves(found), strict=True):
            out[...] = x

    shapes = (m, k), (k, n), (k, m), (n, k)
    args = [rng.integers(-9, 9, (*batch, *shape)).astype(np.float32) for shape in shapes]
    jax.tree.map(np.testing.assert_array_equal, multiply(*args), plain(*args))


def test_a_factor_with_gaps_between_its_rows_serves_its_other_uses():
    def plain(a, b):
        c = a * b + 1
        carried = jax.lax.fori_loop(0, 3, lambda _, x: (x @ c) % 5, c)
        return a @ c, c.reshape(64, 256), c.T, c.sum(0), carried

    @jx.kernel(out_shape=lambda *args: jax.eval_shape(plain, *args), backend="cpu")
    def uses(a, b, *outs):
        for out, x in zip(outs, plain(a[...], b[...]), strict=True):
            out[...] = x

    args = rng.integers(-9, 9, (2, 128, 128)).astype(np.float32)
    jax.tree.map(np.testing.assert_array_equal, uses(*args), plain(*args))


@pytest.mark.parametrize("n", [256, 1000])
def test_tiny_programs_share_vectors(n):
    def plain(x, ids):
        y = jnp.exp(x[..., ::-1]) * np.arange(3)
        return y, jnp.zeros(7).at[ids].add(y.sum((0, 2))), y.sum()

    @jx.kernel(out_shape=lambda *args: jax.eval_shape(plain, *args), grid=(2, n), backend="cpu")
    def tiny(x, ids, out, bins, total):
        at = jx.program_id(0), jx.program_id(1)
        out[at] = jnp.exp(x[at][::-1]) * jnp.arange(3)
        jx.atomic_add(bins, ids[at[1]], out[at].sum())
        jx.atomic_add(total, ..., out[at].sum())

    x, ids = rng.normal(size=(2, n, 3)).astype(np.float32), rng.integers(-7, 9, n)
    assert re.search(r"fmul <(8|16) x float>", tiny.source(x, ids))
    loss = lambda fn: lambda x: sum(jnp.sum(y**2) for y in fn(x, ids))
    for found, expected in zip(
        *((*fn(x, ids), jax.grad(loss(fn))(x)) for fn in (tiny, plain)), strict=False
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_columns_of_a_narrow_tile():
    def plain(x, w):
        y = jnp.where(x > 0, jnp.exp(x) * w, x.sum(1, keepdims=True))
        return y[:, 0] * y[::-1, 2] + y.sum(1)

    @jx.kernel(out_shape=lambda x, w: x[:, 0], backend="cpu")
    def columns(x, w, out):
        out[...] = plain(jx.load(x, ..., mask=np.arange(3) != 1, other=w[...]), w[...])

    x, w = rng.normal(size=(50, 3)).astype(np.float32), np.float32([[1, 2, 3]])
    np.testing.assert_allclose(
        columns(x, w), plain(np.where([1, 0, 1], x, w), w), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int16"])
def test_a_product_whose_right_factor_is_copied_in_panels(dtype):
    a, b = (np.arange(n * m).reshape(n, m) % 5 - 2 for n, m in ((37, 33), (2 * 33, 256)))

    @jx.kernel(out_shape=jax.ShapeDtypeStruct((2, 37, 256), dtype), grid=2, backend="cpu")
    def product(a, b, out):
        out[jx.program_id(0)] = a[...] @ b[jx.program_id(0)]

    with jax.enable_x64():
        b = b.reshape(2, 33, 256)
        np.testing.assert_array_equal(product(jnp.asarray(a, dtype), jnp.asarray(b, dtype)), a @ b)


@pytest.mark.parametrize(
    ("m", "k", "cores", "dtype"),
    [(512, 192, 1, "float32"), (131, 135, 1, "int32"), (256, 150, 3, "float64")],
)
def test_a_transposed_left_factor_is_summed_in_slabs(m, k, cores, dtype, change_host):
    a, b = (rng.integers(-9, 9, (k, n)).astype(dtype) for n in (m, 80))
    like = jax.ShapeDtypeStruct((m, 80), dtype)

    @jx.kernel(out_shape=(like, like), backend="cpu")
    def product(a, b, stored, added):
        stored[...] = a[...].T @ b[...]
        added[...] += a[...].T @ (b[...] + 1)

    change_host(cores=cores)
    with jax.enable_x64():
        assert "i64 64)" in product.source(a, b)
        jax.tree.map(np.testing.assert_array_equal, product(a, b), (a.T @ b, a.T @ (b + 1)))
