"""The call of `jax-triton`, as far as it goes without a device, and what is said if it cannot."""

import ast
import importlib.metadata
import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from tests.compiler.backends.programs import ints, matmul, spec
from tests.compiler.backends.triton.kernels import hints


def mixed(**settings):
    """A kernel with a parameter of every role, whose outputs come in an awkward order."""

    @jx.kernel(
        out_shape=lambda unused, start, x: (x, spec(3), start),
        grid=(2, 3),
        input_output_aliases={1: 2},
        scratch_shapes=[spec(4)],
        backend="triton",
        **settings,
    )
    def mixed(unused, start, x, whole, sums, counts, local):
        i, j = jx.program_id(0), jx.program_id(1)
        local[j] = x[i, j]
        whole[i, j] = local[...].sum()
        jx.atomic_add(sums, j, x[i, j])
        jx.atomic_add(counts, i, 1)

    return mixed


SHAPES = spec(9), ints(2), spec(2, 3)


def test_outputs_start_right_and_arguments_stay(gpu):
    start, x = jnp.array([10, 20]), jnp.arange(6.0).reshape(2, 3)
    whole, sums, counts = mixed()(jnp.zeros(9), start, x)
    np.testing.assert_array_equal(whole, x)
    np.testing.assert_array_equal(sums, [3, 5, 7])
    np.testing.assert_array_equal(counts, [13, 23])
    np.testing.assert_array_equal(start, [10, 20])


def test_a_ref_is_updated_in_place(gpu):
    ref = jax.new_ref(jnp.ones(3))
    jx.kernel(lambda x: jx.store(x, 1, 5.0), out_shape=(), backend="triton")(ref)
    np.testing.assert_array_equal(ref[...], [1, 5, 1])


@pytest.fixture
def plugin(interpreter):
    """JAX's real CUDA plugin, told that there is an sm_80. It records the calls that it builds."""
    from jaxlib import gpu_triton

    if not hasattr(gpu_triton, "TritonKernel"):
        pytest.skip("needs the package jax-cuda13-plugin, but no GPU")
    names = "TritonKernel", "TritonKernelCall", "create_array_parameter"
    spies = {name: mock.Mock(wraps=getattr(gpu_triton, name)) for name in names}
    with mock.patch.multiple(gpu_triton, get_compute_capability=lambda device: 80, **spies):
        yield gpu_triton


def test_the_custom_call(plugin):
    kernel = mixed(num_warps=2)
    text = jax.jit(kernel).trace(*SHAPES).lower(lowering_platforms=("cuda",)).as_text()
    (call,) = [line for line in text.splitlines() if "custom_call @triton_kernel_call" in line]
    operands, results = (
        re.findall(r"tensor<(\w+)>", x) for x in call.split(" : (")[-1].split("->")
    )
    # The runtime hands out the operands and then the results, so the aliased ones must come last.
    assert operands == ["2x3xf32", "2xi32", "3xf32"]
    assert results == ["2x3xf32", "6x16xf32", "2xi32", "3xf32"]
    aliases = re.findall(r"output_tuple_indices = \[(\d)\], operand_index = (\d)", call)
    assert aliases == [("2", "1"), ("3", "2")]
    parameters = re.findall(r"^    (\w+)_ptr,", kernel.source(*SHAPES), re.MULTILINE)
    assert parameters == ["x", "counts", "sums", "whole", "workspace_float32"]

    name, warps, _, _, ptx, *_ = plugin.TritonKernel.call_args.args
    assert (name, warps) == ("mixed_kernel", 2) and ".target sm_80" in ptx
    assert plugin.TritonKernelCall.call_args.args[1:4] == (6, 1, 1)
    assert plugin.create_array_parameter.call_count == len(parameters)


def test_gradients_lower_under_shard_map(plugin):
    mesh = jax.sharding.AbstractMesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    norm = jax.shard_map(
        jx.ops.rms_norm, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data")
    )
    with jx.use_backend("triton"):
        traced = jax.jit(jax.value_and_grad(lambda x: norm(x).sum())).trace(spec(8, 32))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @triton_kernel_call") == 2 and "callback" not in text


def test_options_are_autotuned(gpu):
    import jax_triton

    @jx.autotune(warps=[1, 8], stages=[1, 4], verbose=False)
    @jx.kernel(
        out_shape=lambda x, **_: x,
        num_warps=lambda x, warps, stages: warps,
        num_stages=lambda x, warps, stages: stages,
        backend="triton",
    )
    def double(x, out, *, warps, stages):
        out[...] = 2 * x[...]

    with mock.patch.object(jax_triton, "triton_call", wraps=jax_triton.triton_call) as spy:
        np.testing.assert_array_equal(double(jnp.arange(3.0)), [0, 2, 4])
    tried = {(call.kwargs["num_warps"], call.kwargs["num_stages"]) for call in spy.call_args_list}
    assert tried == {(1, 1), (1, 4), (8, 1), (8, 4)}


@pytest.mark.parametrize("setting", [{"num_warps": 3}, {"num_stages": 0}, {"num_warps": 4.0}])
def test_bad_options(setting):
    with pytest.raises((ValueError, TypeError), match=next(iter(setting))):
        mixed(**setting).source(*SHAPES)


@pytest.mark.parametrize(
    "version, advice",
    [("0.12.1", r"pip install 'jaxext\[triton\]'"), ("0.10.2", "`jax>=0.11.2,<0.13` in place of")],
)
def test_without_the_extra(monkeypatch, version, advice):
    monkeypatch.setattr("jax.__version__", version)
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    with pytest.raises(ImportError, match=f"mixed: .*{advice}"):
        jax.jit(mixed()).lower(*SHAPES)


def test_with_triton_alone(interpreter, monkeypatch):
    def version(package):
        raise importlib.metadata.PackageNotFoundError(package)

    monkeypatch.setattr("importlib.metadata.version", version)
    with pytest.raises(ImportError, match=r"keep this Triton.*--no-deps jax-triton"):
        jax.jit(mixed()).lower(*SHAPES)


def test_with_an_old_triton(interpreter, monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.5.1")
    with pytest.raises(ImportError, match=r"Install `triton>=3.6,<3.10` in place of 3.5.1"):
        jax.jit(mixed()).lower(*SHAPES)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_without_a_gpu(interpreter, monkeypatch, platform):
    monkeypatch.setattr(interpreter, "is_gpu", False)
    with pytest.raises(RuntimeError, match=rf"needs an NVIDIA or AMD GPU.*{platform}.*jax\[cuda"):
        jax.jit(mixed()).trace(*SHAPES).lower(lowering_platforms=(platform,))


def test_without_the_gpu_plugin(interpreter, monkeypatch):
    monkeypatch.delattr("jaxlib.gpu_triton.TritonKernel", raising=False)
    with pytest.raises(RuntimeError, match=r"needs JAX's GPU support.*jax\[cuda"):
        jax.jit(mixed()).trace(*SHAPES).lower(lowering_platforms=("cuda",))


def test_a_tile_past_tritons_limit():
    kernel = jx.kernel(lambda x, out: jx.store(out, ..., x[...]), out_shape=lambda x: x)
    with pytest.raises(NotImplementedError, match=r"\(1025, 1000\).*test_launch.py.*xla"):
        kernel.source(spec(1025, 1000), backend="triton")


def test_the_source_holds_the_hints():
    text = hints.source(spec(64), ints(2), backend="triton")
    for word in ("tl.multiple_of(", "tl.max_contiguous(", 'cache_modifier=".cg"', "volatile=True"):
        assert word in text
    assert 'eviction_policy="evict_last"' in text and "num_warps=2, num_stages=3" in text
    assert "debug_barrier" not in text


def test_users_text_stays_out_of_the_code():
    def body(x, out):
        jx.debug_print('"""\nmarker %s {}', x["a b\nmarker"][0])
        out[...] = x["a b\nmarker"][...] + x["a-b-marker"][...]

    kernel = jx.kernel(body, out_shape=spec(2), name="1 é\nimport marker")
    text = kernel.source({"a b\nmarker": spec(2), "a-b-marker": spec(2)}, backend="triton")
    *imports, function = ast.parse(text).body
    assert text.isascii() and "%s" not in text and len(imports) == 2
    names = [argument.arg for argument in function.args.args]
    assert function.name == "x1_import_marker_kernel" and len(set(names)) == len(names)


def test_a_matmul_accumulates_in_registers():
    text = matmul.source(spec(500, 250), spec(250, 300), backend="triton")
    loop = "".join(line for line in text.splitlines() if line.startswith(" " * 8))
    assert "tl.dot(" in loop and "out_ptr" not in loop and "barrier" not in loop
