"""Rules that emit MLIR."""

from collections.abc import Callable

import jax
import numpy as np
from jax.extend.mlir import ir
from jaxtyping import Array, PyTree

from jaxext._compat import Aval, LoweringContext, core, mlir
from jaxext.extend._checks import Rule, describe


def lower_fun(function: Callable) -> Callable:
    """The lowering rule that emits what the JAX function `function(*args, **params)` does."""
    return mlir.lower_fun(lambda *args, **params: jax.tree.leaves(function(*args, **params)), True)


def checked(rule: Rule) -> Callable:
    def run(ctx: LoweringContext, /, *args: Array, **params: object) -> PyTree:
        results = rule(ctx, *args, **params)
        if isinstance(results, ir.Value) or not hasattr(results, "__iter__"):
            rule.fail(f"must return a list of MLIR values, but it returned {describe(results)}")
        results = list(results)
        rule.items(results, len(ctx.avals_out), "an MLIR value for each output")
        for i, (value, aval) in enumerate(zip(results, ctx.avals_out, strict=True)):
            if not _is_plain(aval):
                continue
            wanted = ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype))
            found = value.type if isinstance(value, ir.Value) else describe(value)
            if not isinstance(value, ir.Value) or found != wanted:
                rule.fail(f"returned {found} for output {i}, which is {wanted}")
        return results

    return run


def _is_plain(aval: Aval) -> bool:
    """Whether a type is one tensor of a fixed shape in MLIR."""
    return (
        isinstance(aval, core.ShapedArray)
        and isinstance(aval.dtype, np.dtype)
        and all(isinstance(n, int) for n in aval.shape)
    )
