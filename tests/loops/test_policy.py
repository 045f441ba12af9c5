"""Policies are checked when built, and keep what they say where they say."""

import collections

import jax
import jax.numpy as jnp
import pytest

import jaxext as jx

Policy = jx.ScanCheckpointPolicy


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(save_carries="ofload"), "save_carries.*'offload'.*'ofload'"),
        (dict(save_inputs=1), "save_inputs"),
        (dict(nested=0), "nested"),
        (dict(nested=2.5), "nested"),
        (dict(checkpoints=-1), "checkpoints"),
        (dict(checkpoints=True), "checkpoints"),
        (dict(memory_budget="lots"), "memory_budget"),
        (dict(memory_budget=0), "memory_budget"),
        (dict(prevent_cse="yes"), "prevent_cse"),
        (dict(save_block_internals=[1]), "save_block_internals"),
        (dict(offload_block_internals=True), "offload_block_internals"),
        (dict(nested=True, checkpoints=3), "only one"),
        (dict(checkpoints=3, memory_budget=100), "only one"),
        (dict(checkpoints=3, disable=True), "no effect"),
        (dict(checkpoints=3, save_carries=False), "save_carries"),
        (dict(checkpoints=3, save_block_internals=True), "List the names"),
        (dict(simple=True, save_block_internals="a"), "simple"),
        (dict(save_block_internals=True, offload_block_internals="a"), "List the names"),
        (
            dict(save_block_internals="a", offload_block_internals=["a", "b"]),
            r"\['a'\] are in both",
        ),
    ],
)
def test_bad_policy(fields, message):
    with pytest.raises(ValueError, match=message):
        Policy(**fields)


@pytest.mark.parametrize("remat", ["nsted", 3])
def test_bad_preset(remat):
    with pytest.raises(ValueError, match="`remat` must be.*'nested'"):
        jx.scan(lambda c: (c, None), "t", remat=remat)


def test_policies_are_normalised_and_hashable():
    assert Policy(save_block_internals="attn").save_block_internals == ("attn",)
    assert (
        len({Policy(save_block_internals=["a", "b"]), Policy(save_block_internals=("b", "a"))}) == 1
    )
    assert Policy(nested=True) != Policy(nested=1)
    assert Policy.from_bool_or_str("full") == Policy.from_bool_or_str("recompute")
    budgets = [Policy(memory_budget=b).memory_budget for b in ("2GiB", "1.5 kB", 4e3, "7")]
    assert budgets == [2 * 2**30, 1500, 4000, 7]


N = 36
WIDTHS = {3: "carry", 4: "input", 5: "a", 6: "b"}


def kept(remat):
    """How many values of each kind the gradient keeps beyond its arguments, and where."""

    def loss(w, init, xs):
        def step(c, x):
            a = jx.checkpoint_name(c @ w[0] + x @ w[1], "a")
            b = jx.checkpoint_name(jnp.sin(a) @ w[2], "b")
            return jnp.sin(b) @ w[3]

        return jx.fold(step, "t", remat=remat)(init, xs)

    w = [jnp.ones(shape) for shape in [(3, 5), (4, 5), (5, 6), (6, 3)]]
    residuals = lambda *args: jax.tree.leaves(jax.vjp(loss, *args)[1])
    jaxpr = jax.make_jaxpr(residuals)(w, jnp.ones(3), jnp.ones((N, 4))).jaxpr
    counts = collections.Counter()
    for var in set(jaxpr.outvars) - set(jaxpr.invars):
        if var.aval.ndim == 2:
            place = "host " * (var.aval.memory_space == jax.memory.Space.Host)
            counts[place + WIDTHS[var.aval.shape[1]]] += var.aval.shape[0]
    return dict(counts)


EVERYTHING = {"carry": N, "a": 2 * N, "b": 2 * N}  # The sine and the cosine of each.


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("remat", "expected"),
    [
        (False, EVERYTHING),
        (None, EVERYTHING),
        ("save_all", EVERYTHING),
        (Policy(disable=True), EVERYTHING),
        (True, {"carry": N}),
        (Policy(save_inputs=True), {"carry": N}),
        ("offload", {"host carry": N, "host input": N}),
        (Policy(save_carries="offload"), {"host carry": N}),
        (Policy(save_block_internals="a"), {"carry": N, "a": N}),
        (Policy(offload_block_internals="b"), {"carry": N, "host b": N}),
        (jax.checkpoint_policies.save_only_these_names("b"), {"carry": N, "b": N}),
        # The start of every block but the last, and the tape of the last.
        ("nested", {"carry": 5 + 6}),
        (Policy(nested=4), {"carry": 3 + 9}),
        (Policy(nested=4, save_block_internals="a"), {"carry": 3 + 9, "a": 9}),
        (Policy(nested=4, save_block_internals=True), {"carry": 3 + 9, "a": 18, "b": 18}),
        (Policy(nested=4, save_carries="offload"), {"host carry": 3 + 9}),
        # The checkpoints, and the carry of the step that is reversed first.
        ("full", {"carry": 6 + 1}),
        (Policy(checkpoints=3), {"carry": 3 + 1}),
        (Policy(checkpoints=3, save_block_internals="a"), {"carry": 4, "a": N}),
        (
            Policy(checkpoints=3, save_carries="offload", offload_block_internals="b"),
            {"host carry": 4, "host b": N},
        ),
        (Policy(memory_budget="1MiB"), EVERYTHING),
        (Policy(memory_budget="1MiB", offload_block_internals="b"), {"carry": N, "host b": N}),
    ],
    ids=lambda x: getattr(x, "__qualname__", repr(x)),  # A function's repr holds its address.
)
def test_what_is_kept(remat, expected):
    assert kept(remat) == expected


def test_a_carry_that_is_not_needed_is_not_kept():
    def loss(xs):
        step = lambda c, x: jnp.sin(jx.checkpoint_name(c.sum() + x, "a")).sum() * jnp.ones(3)
        remat = Policy(save_carries=False, save_block_internals="a")
        return jx.fold(step, "t", remat=remat)(jnp.ones(3), xs)

    residuals = jax.eval_shape(lambda xs: jax.tree.leaves(jax.vjp(loss, xs)[1]), jnp.ones((N, 5)))
    assert [r.shape for r in residuals if r.shape[:1] == (N,)] == [(N, 5)]


@pytest.mark.parametrize("field", ["save_block_internals", "offload_block_internals"])
def test_unmarked_name_warns(field):
    inner = jax.jit(lambda c: jx.checkpoint_name({"c": c, "f": "text"}, "attn")["c"])
    with pytest.warns(UserWarning, match=r"\['atn'\].*marks \['attn'\]") as caught:
        jx.fold(inner, jx.Axis("t", 2), remat=Policy(**{field: "atn"}))(1.0)
    assert caught[0].filename == __file__


def test_offload_transfers_slices_and_never_a_whole_buffer():
    loss = lambda c, xs: jx.fold(lambda c, x: jnp.sin(c * x), "t", remat="offload")(c, xs).sum()
    traced = jax.jit(jax.grad(loss)).trace(jnp.ones(128), jnp.ones((N, 128)))
    lines = traced.lower(lowering_platforms=("tpu",)).as_text().splitlines()
    moves = [line for line in lines if "annotate_device_placement" in line]
    assert sum('"pinned_host"' in line for line in moves) == 2
    assert sum('"device"' in line for line in moves) == 2
    assert all(line.split("->")[-1].strip().startswith("tensor<128xf32>") for line in moves)


@pytest.mark.parametrize("schedule", [{}, {"checkpoints": 3}])
def test_prevent_cse(schedule):
    def barriers(prevent_cse):
        fold = jx.fold(jnp.sin, jx.Axis("t", 9), remat=Policy(prevent_cse=prevent_cse, **schedule))
        return "optimization_barrier" in jax.jit(jax.grad(fold)).lower(1.0).as_text()

    assert barriers(True) and not barriers(False)
