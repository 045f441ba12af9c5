"""The verifier finds each kind of malformed kernel, and no back end compiles one."""

import dataclasses

import numpy as np
import pytest

from jaxext._compiler import backends, pipeline
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.verify import InvalidIR, verify
from tests.compiler.passes.samples import floats, import_kernel


def negate(x, out):
    out[...] = -x[...]


def with_ops(kernel, change):
    body = dataclasses.replace(kernel.body, ops=tuple(change(kernel.body.ops)))
    return dataclasses.replace(kernel, body=body)


def with_map(kernel, **fields):
    (op,) = (op for op in kernel.ops if isinstance(op, nodes.MapOp))
    for name, value in fields.items():
        object.__setattr__(op if name == "fn" else op.result, name, value)
    return kernel


FAULTS = {
    "not in scope": lambda k: with_ops(k, reversed),
    "defined twice": lambda k: with_ops(k, lambda ops: (*ops, *ops)),
    "read-only": lambda k: dataclasses.replace(k, inputs=k.inputs + k.outputs, outputs=()),
    "buffer `x` is not in scope": lambda k: dataclasses.replace(k, inputs=()),
    "needs an int32 id": lambda k: dataclasses.replace(k, grid=(2,)),
    "unknown": lambda k: with_map(k, fn="frobnicate"),
    "other arguments": lambda k: with_map(k, fn="add"),
    "must be float32": lambda k: with_map(k, dtype=np.dtype(np.int32)),
    "do not broadcast": lambda k: with_map(k, shape=(5,)),
}


@pytest.fixture
def kernel():
    return pipeline.SIMPLIFY(import_kernel(negate, floats(4)))


@pytest.mark.parametrize("fault", FAULTS)
def test_faults(kernel, fault):
    verify(kernel)
    with pytest.raises(InvalidIR, match=fault):
        verify(FAULTS[fault](kernel))


@pytest.mark.parametrize("backend", ["cpu", "xla", "debug"])
def test_code_is_generated_from_verified_ir_only(kernel, backend, monkeypatch):
    monkeypatch.setenv("JAXEXT_VERIFY_IR", "0")
    broken = with_map(kernel, shape=(4,), dtype=np.dtype(np.int32))
    with pytest.raises(InvalidIR):
        backends._module(backend).run(broken, [np.ones(4, np.float32)], True)
