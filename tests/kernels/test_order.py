"""A kernel gives the result of running its programs one at a time, in the grid's order."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import jaxext as jx
from tests.kernels.helpers import assert_close, assert_same_function, compiled, f32, normal, run

pid = jx.program_id
N = 16
X, IDS = normal(N), np.arange(N, dtype=np.int32) * 7 % 5


def looped(body, grid, x, ids, start):
    """What a loop over the grid gives. These bodies take their ids as arguments."""
    out = np.array(start)
    for position in itertools.product(*map(range, grid)):
        body(*position, x, ids, out)
    return out


def scanned(body, grid, x, ids, start):
    """The same on JAX's own refs, so that JAX can differentiate it."""
    out = jax.new_ref(start + 0 * x[0])

    def step(_, position):
        return None, body(*position, x, jnp.asarray(ids), out)

    lax.scan(step, None, np.indices(grid, np.int32).reshape(len(grid), -1).T)
    return out[...]


def as_kernel(body, grid, **settings):
    def program(x, ids, start, out):
        body(*map(pid, range(len(grid))), x, ids, out)

    settings = dict(out_shape=lambda x, ids, start: start, input_output_aliases={2: 0}) | settings
    return jx.kernel(program, grid=grid, **settings)


def how(kernel, *args):
    """The programs of each kernel that a call may run, and what `explain` says of their order."""
    report = jx.explain(kernel, *args)
    reasons = [path.reason for path in report.slow_paths if "another writes" in path.reason]
    return [k.programs for k in report.kernels], " ".join(reasons)


def add(p, x, ids, out):
    out[ids[p]] += x[p]


def subtract_twice(p, x, ids, out):
    out[ids[p]] = out[ids[p]] - x[p]
    out[p % 3] = x[p] ** 2 + out[p % 3]


def add_a_window(p, x, ids, out):
    out[p // 2 + np.arange(3)] += x[p]
    out[ids[p] - 2 + np.arange(4)] += x[p] * np.arange(4, dtype=np.float32)


def largest(p, x, ids, out):
    out[ids[p]] = (out[ids[p]] + x[p] + abs(out[ids[p]] - x[p])) / 2


def multiply(p, x, ids, out):
    out[ids[p]] *= x[p]


def negate(p, x, ids, out):
    out[ids[p]] = x[p] - out[ids[p]]


def prefix(p, x, ids, out):
    out[p] = out[(p + N - 1) % N] + x[p]


def look_ahead(p, x, ids, out):
    out[p] = out[(p + 1) % N] * x[p]


def exchange(p, x, ids, out):
    first, second = out[p] * x[p], out[ids[p]] * 1
    out[p], out[ids[p]] = second, first


def old_value_twice(p, x, ids, out):
    old = out[ids[p]] * 1
    out[ids[p]] = old + old * x[p]


def read_the_sum(p, x, ids, out):
    out[0] += x[p]
    out[1 + p % 15] = out[0]


def two_reads_first(p, x, ids, out):
    first, second = out[ids[p]] + x[p], out[p % 5] + 1
    out[ids[p]], out[p % 5] = first, second


def repeated_lanes(p, x, ids, out):
    out[ids[p] + np.array([0, 1, 0])] += x[p] * np.arange(3, dtype=np.float32)


def last_store(p, x, ids, out):
    out[ids[p]] = x[p]


def overlapping_stores(p, x, ids, out):
    out[p // 2 + np.arange(3)] = x[p] * np.arange(3, dtype=np.float32)


def chase(p, x, ids, out):
    out[(out[p] > 0) * 3 + ids[p]] = x[p]


def wavefront(i, j, x, ids, out):
    out[4 * i + j] = 0.5 * (out[(4 * i + j + 12) % N] + out[(4 * i + j + 15) % N]) + x[4 * i + j]


def down_columns(i, j, x, ids, out):
    out[4 * i + j] = out[(4 * i + j + 12) % N] * x[4 * i + j]


SUMS = [add, subtract_twice, add_a_window]
ORDERED = [
    largest, multiply, negate, prefix, look_ahead, exchange, old_value_twice, read_the_sum,
    two_reads_first, repeated_lanes, last_store, overlapping_stores, chase,
]  # fmt: skip
GRIDS = dict.fromkeys(SUMS + ORDERED, (N,)) | dict.fromkeys([wavefront, down_columns], (4, 4))
START = normal(N, seed=1)


@pytest.mark.sampled
@pytest.mark.parametrize("body", GRIDS)
def test_values(body):
    kernels = [as_kernel(body, GRIDS[body], backend=name) for name in ("cpu", "xla", "debug")]
    found = run(lambda *args: [kernel(*args) for kernel in kernels], X, IDS, START)
    assert_close(found, [looped(body, GRIDS[body], X, IDS, START)] * 3)


@pytest.mark.parametrize(
    "body, backend", [(add, "cpu"), (multiply, "cpu"), (exchange, "xla"), (wavefront, "cpu")]
)
def test_derivatives(body, backend):
    kernel = as_kernel(body, GRIDS[body], backend=backend)
    assert_same_function(
        lambda x, start: kernel(x, IDS, start),
        lambda x, start: scanned(body, GRIDS[body], x, IDS, start),
        X,
        START,
    )


def test_only_the_axes_that_need_it_run_in_order():
    programs = lambda body: how(as_kernel(body, GRIDS[body]), X, IDS, START)
    assert [programs(body) for body in SUMS] == [([N], "")] * 3
    assert programs(down_columns)[0] == [4]
    count, reason = programs(prefix)
    assert count == [1] and "grid axes [0], so they run in order" in reason


def permuted(x, out):
    out[(pid(0) * 77) % 256] *= x[pid(0)]


def one_writer(x, out):
    jx.when(pid(0) == 3)(lambda: jx.store(out, 0, x[0]))
    jx.store(out, 1, x[1], mask=pid(0) == 7)


def triangle(x, out):
    row = pid(0) * (pid(0) - 1) // 2
    lax.fori_loop(0, pid(0), lambda i, _: jx.store(out, row + i, x[i]), None)


def guarded_by_data(x, out):
    jx.when(x[pid(0)] > 0)(lambda: jx.store(out, pid(0) ^ 1, x[0]))


def marking(x, out):
    out[x[pid(0)].astype(int)] = 1.0


def two_halves(x, out):
    out[pid(0)] = out[pid(0) + 2**23] + x[0]


def by_digits(x, out):
    row, column = divmod(pid(0), 1024)
    out[column * 2**13 + row] *= x[0]


@pytest.mark.parametrize(
    "body, grid",
    [
        *((body, 256) for body in (permuted, one_writer, triangle, guarded_by_data, marking)),
        *((body, 2**23) for body in (two_halves, by_digits)),
    ],
)
def test_independent_programs_stay_parallel(body, grid):
    kernel = jx.kernel(body, out_shape=f32(2**24), grid=grid, backend="xla")
    assert how(kernel, f32(256)) == ([grid], "")


def test_a_program_owns_its_block_whatever_it_indexes():
    block = jx.BlockSpec((4,), lambda i: i)

    @jx.kernel(out_shape=X, grid=4, in_specs=block, out_specs=block)
    def kernel(ids, out):
        out[ids[0]] = out[ids[1]] + 1

    assert how(kernel, IDS) == ([4], "")


@compiled
def test_overlapping_blocks(backend):
    @jx.kernel(
        out_shape=f32(8),
        grid=6,
        out_specs=jx.BlockSpec((pl.Element(3),), lambda i: i),
        backend=backend,
    )
    def kernel(x, out):
        out[...] = out[...] * 2 + x[pid(0)]

    expected = np.zeros(8)
    for p in range(6):
        expected[p : p + 3] = expected[p : p + 3] * 2 + X[p]
    assert_close(run(kernel, X), expected)


def test_integer_updates_are_atomics():
    @jx.kernel(out_shape=[IDS[:5]] * 2, grid=N)
    def kernel(ids, last, seen):
        last[ids[pid(0)]] = jnp.maximum(last[ids[pid(0)]], pid(0))
        seen[ids[pid(0)]] |= 1 << pid(0)

    visitors = [np.flatnonzero(IDS == k) for k in range(5)]
    expected = [[p.max() for p in visitors], [(1 << p).sum() for p in visitors]]
    assert np.array_equal(run(kernel, IDS), expected) and how(kernel, IDS) == ([N], "")


@compiled
def test_slots_from_a_counter_need_no_loop(backend):
    @jx.kernel(out_shape=[f32(5), IDS[0]], grid=N, backend=backend)
    def ring(x, out, count):
        out[jx.atomic_add(count, ..., 1) % 5] = x[pid(0)]

    assert how(ring, X) == ([N], "")
    assert_same_function(lambda x: ring(x)[0], lambda x: x[np.array([15, 11, 12, 13, 14])], X)


@pytest.mark.parametrize("inside", [True, False])
def test_a_lock_keeps_triton_parallel_for_its_own_section_alone(inside):
    @jx.kernel(out_shape=[f32(), IDS[0]], grid=N, backend="triton")
    def product(x, out, lock):
        lax.while_loop(lambda old: old != 0, lambda _: jx.atomic_cas(lock, 0, 1), 1)
        out[...] *= x[pid(0)]
        jx.atomic_xchg(lock, ..., 0)
        if not inside:
            out[...] *= 2

    assert how(product, X)[0] == [N if inside else 1]


def test_refs_batches_and_pallas():
    def body(x, ids, out):
        multiply(pid(0), x, ids, out)

    ref = jax.new_ref(START)
    jx.kernel(body, out_shape=(), grid=N)(X, IDS, ref)
    assert_close(ref[...], looped(multiply, (N,), X, IDS, START))

    ids = np.stack([IDS, IDS[::-1]])
    found = run(jax.vmap(as_kernel(negate, (N,)), (None, 0, None)), X, ids, START)
    assert_close(found, np.stack([looped(negate, (N,), X, row, START) for row in ids]))

    ported = jx.pallas_call(lambda *refs: negate(pl.program_id(0), *refs), X, grid=N)
    assert_close(run(ported, X, IDS), looped(negate, (N,), X, IDS, 0 * X))


@compiled
def test_a_traced_grid(backend):
    def call(n):
        return as_kernel(prefix, (n,), backend=backend)(X, IDS, START)

    assert_close(run(call, 11), looped(prefix, (11,), X, IDS, START))


def test_tiles_of_a_traced_grid_stay_parallel():
    def double(x, out):
        lanes = pid(0) * 4 + jnp.arange(4)
        out[lanes] = 2 * x[lanes]

    assert not how(lambda n: jx.kernel(double, out_shape=X, grid=n)(X), np.int32(4))[1]


@pytest.mark.parametrize("sequential", [(), (0,), (1,)])
def test_scratch_lives_on_along_the_sequential_axes_alone(sequential):
    @jx.kernel(out_shape=f32(), grid=(3, 4), scratch_shapes=f32(), sequential=sequential)
    def kernel(x, out, total):
        total[...] += x[4 * pid(0) + pid(1)]
        out[...] = out[...] / 2 + total[...]

    totals = X[:12].reshape(3, 4)
    totals = totals.cumsum(*sequential) if sequential else totals
    assert_close(run(kernel, X), totals.ravel() @ 0.5 ** np.arange(12)[::-1])


def test_scratch_for_each_of_a_traced_number_of_programs_is_refused():
    def body(out, count):
        count[...] += 1
        out[...] *= count[...]

    settings = dict(out_shape=f32(), scratch_shapes=f32(), sequential=0)
    with pytest.raises(ValueError, match=r"grid axis 1.*`count`.*fixed size"):
        jax.eval_shape(lambda n: jx.kernel(body, grid=(3, n), **settings)(), 4)


def scale_rows(p, x, ids, out):
    for _ in range(3):
        out[ids[p]] = (out[ids[p]] + x[p]) / (2 + out[ids[p]] ** 2)


@compiled
def test_indices_from_data_are_checked_at_run_time(backend):
    x, start = normal(64, 1024), normal(80, 1024, seed=1)
    distinct = np.random.default_rng(0).permutation(80)[:64].astype(np.int32)
    from_the_end = np.append(distinct[:-1], distinct[0] - 80)
    kernel = as_kernel(scale_rows, (64,), backend=backend)
    programs, reason = how(kernel, x, distinct, start)
    assert sorted(programs) == [1, 64, 64] and "checks the indices" in reason

    ids = np.stack([distinct, from_the_end])
    expected = np.stack([looped(scale_rows, (64,), x, row, start) for row in ids])
    each = lambda ids: kernel(x, ids, start)
    assert_close(run(lambda ids: [lax.map(each, ids), jax.vmap(each)(ids)], ids), [expected] * 2)


def test_the_gradient_of_a_checked_kernel():
    x, ids = normal(64), np.stack([np.arange(64)[::-1], np.arange(64) % 9]).astype(np.int32)
    kernel = as_kernel(negate, (64,), backend="xla")
    assert "checks the indices" in how(kernel, x, ids[0], x)[1]

    def gradients(fn):
        gradient = jax.grad(lambda x, ids: (fn(x, ids, x) ** 2).sum())
        return run(lambda x: lax.map(lambda row: gradient(x, row), ids), x)

    assert_close(gradients(kernel), gradients(lambda *args: scanned(negate, (64,), *args)))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_each_device_keeps_the_order_of_its_own_rows(kind):
    @jx.kernel(out_shape=lambda x: x, grid=(4, 4))
    def running_sums(x, out):
        i, j = pid(0), pid(1)
        out[i, j] = jx.load(out, (i, j - 1), mask=j > 0) + x[i, j]

    mesh = jax.make_mesh((2,), ("rows",), (getattr(jax.sharding.AxisType, kind),))
    x = jax.device_put(X.reshape(4, 4), jax.NamedSharding(mesh, jax.P("rows")))
    found = jax.jit(running_sums)(x)
    assert_close(found, X.reshape(4, 4).cumsum(1))
    assert found.sharding.shard_shape(found.shape) == (2, 4)


def test_a_checked_kernel_on_a_mesh():
    x, ids = normal(64), np.append(np.arange(64)[::-1], np.arange(64) % 9).astype(np.int32)
    kernel = as_kernel(negate, (64,), backend="xla")
    expected = [looped(negate, (64,), x, part, x) for part in np.split(ids, 2)]
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))
    whole, split = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))
    each = jax.shard_map(lambda ids: kernel(x, ids, x), mesh=mesh, out_specs=split.spec)
    assert_close(run(each, jax.device_put(ids, split)), np.concatenate(expected))
    assert_close(run(kernel, *jax.device_put((x, ids[64:], x), whole)), expected[1])


def test_a_promise_keeps_the_grid_and_debug_checks_it():
    promised = lambda backend: as_kernel(multiply, (N,), independent=True, backend=backend)
    distinct = np.arange(N, dtype=np.int32)[::-1]
    assert how(promised("cpu"), X, distinct, START) == ([N], "")
    assert_close(promised("debug")(X, distinct, START), START * X[::-1])
    with pytest.raises(RuntimeError, match=r"read-write race on `out\[0\]`.*independent=True"):
        promised("debug")(X, IDS, START)
    with pytest.raises(TypeError, match=r"`independent` is \(0,\)"):
        as_kernel(multiply, (N,), independent=(0,))
