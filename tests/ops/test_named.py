"""The ops on named arrays whose axes are shuffled, against the same ops on plain arrays."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from jaxext import ops

SIZES = dict(b=2, t=5, s=6, h=4, d=8, v=7, n=3, g=3, e=9)
SEGMENTS = jx.Axis("n", 3)


def array(names):
    """A leading `#` gives integers below 3, and `?` a mask."""
    shape = [SIZES[name] for name in names.lstrip("#?")]
    x = np.random.default_rng(shape).uniform(0.1, 1, shape).astype(np.float32)
    return {"#": (3 * x).astype(np.int32), "?": x > 0.4}.get(names[0], x)


def shuffled(names, named):
    return named(jnp.asarray(array(names).T), tuple(names.lstrip("#?")[::-1]))


# The axes of the arguments and of the result, and the options for named and for plain arrays.
CASES = [
    ("layer_norm", dict(x="btd", scale="d", bias="d"), "btd", {}, {}),
    ("rms_norm", dict(x="btd"), "btd", {"axis": "d"}, {}),
    ("cross_entropy", dict(logits="btv", labels="#bt"), "bt", {}, {}),
    ("linear_cross_entropy", dict(x="btd", weight="dv", labels="#bt", bias="v"), "bt", {}, {}),
    ("attention", dict(query="bthd", key="bthd", value="bthd"), "bthd", {"axis": [*"thd"]}, {}),
    (
        "attention",
        dict(
            query="bthd", key="bshd", value="bshd", mask="?ts", query_offset="#b", segment_ids="#bs"
        ),
        "bthd",
        {"axis": [*"thd"]},
        {},
    ),
    (
        "selective_scan",
        dict(x="btd", delta="btd", A="dn", B="btn", C="btn"),
        "btd",
        {"axis": "t"},
        {},
    ),
    ("grouped_matmul", dict(x="ed", weights="gdv", group_sizes="#g"), "ev", {}, {}),
    ("embedding_bag", dict(table="vd", indices="#bt"), "bd", {"axis": ("v", "t")}, {}),
    ("gather_scatter", dict(x="vd", src="#e", dst="#e", weights="e"), "vd", {"axis": "v"}, {}),
    ("histogram", dict(indices="#bt", weights="bt"), "n", {"num_bins": SEGMENTS}, {"num_bins": 3}),
    *(
        (
            name,
            dict(data="ed", segment_ids="#e"),
            out,
            {"num_segments": SEGMENTS},
            {"num_segments": 3},
        )
        for name, out in (("segment_sum", "nd"), ("segment_max", "nd"), ("segment_softmax", "ed"))
    ),
]


@pytest.mark.sampled
@pytest.mark.parametrize("name, arguments, result, options, plain", CASES)
def test_names_decide_and_positions_do_not(name, arguments, result, options, plain):
    op = getattr(ops, name)
    found = op(**{key: shuffled(x, jx.named) for key, x in arguments.items()}, **options)
    expected = op(**{key: array(x) for key, x in arguments.items()}, **plain)
    np.testing.assert_allclose(found.rearrange(tuple(result)).array, expected, 1e-5, 1e-6)
    assert pickle.loads(pickle.dumps(op)) is op


def test_haliaxs_arrays_come_back_in_their_own_order():
    hax = pytest.importorskip("haliax")
    found = ops.rms_norm(shuffled("btd", hax.named), shuffled("d", hax.named))
    assert type(found) is hax.NamedArray and [axis.name for axis in found.axes] == [*"dtb"]
    np.testing.assert_allclose(found.array.T, ops.rms_norm(array("btd"), array("d")), 1e-5)


def test_mistakes_name_the_argument():
    x, q = shuffled("btd", jx.named), shuffled("bthd", jx.named)
    with pytest.raises(ValueError, match="rms_norm: `axis` must name the axis to normalise"):
        ops.rms_norm(x)
    with pytest.raises(TypeError, match="`labels` has no names"):
        ops.cross_entropy(x, array("#bt"))
    with pytest.raises(ValueError, match="`bias` must have the axes"):
        ops.layer_norm(x, shuffled("d", jx.named), shuffled("t", jx.named))
    with pytest.raises(ValueError, match="could mean the queries or the keys"):
        ops.attention(q, q, q, mask=shuffled("?t", jx.named), axis=[*"thd"])
    with pytest.raises(TypeError, match="`axis` is for named arrays"):
        ops.rms_norm(array("btd"), axis="d")
