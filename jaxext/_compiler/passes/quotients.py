"""`x // n` is a plain division where `x` is not negative, and its bounds are then exact."""

from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR, MapOp, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter


def divisor(x: Value, fn: str, dividend: Value) -> int | None:
    """The positive integer `n`, if `x` is the `div` or the `rem` of `dividend` and `n`."""
    args = x.args_of(fn)
    if not args or args[0] is not dividend or x.dtype.kind not in "iu":
        return None
    number = args[1].number
    return number.item() if number is not None and number.item() > 0 else None


def _is_floor_division(choice: Value) -> bool:
    """Whether a value is `jnp.floor_divide`'s choice between a quotient and one less.

    That takes one off where the signs differ and there is a remainder. If the dividend is not
    negative and the divisor is positive, the signs differ only at 0, which leaves no remainder.
    """
    if not (args := choice.args_of("select")) or not (division := args[2].args_of("div")):
        return False
    dividend, tests = division[0], [test.args_of("ne") for test in args[0].args_of("and")]
    n = divisor(args[2], "div", dividend)
    if not n or dividend.bounds[0] < 0 or not tests or not all(tests):
        return False
    (sign, other_sign), (rest, zero) = tests
    is_positive = other_sign.number == 1 or other_sign.args_of("sign") == division[1:]
    has_rest = divisor(rest, "rem", dividend) == n and zero.number == 0
    return sign.args_of("sign") == (dividend,) and is_positive and has_rest


class _Divide(Rewriter):
    def visit(self, op: Op) -> Values:
        results = super().visit(op)
        # The new value is asked, as the bounds of its dividend may have just become exact.
        if isinstance(op, MapOp) and _is_floor_division(results[0]):
            return [results[0].args_of("select")[2]]
        return results


@compiler_pass
def simplify_quotients(kernel: KernelIR) -> KernelIR:
    found = any(isinstance(op, MapOp) and _is_floor_division(op.result) for op in kernel.ops)
    return _Divide(kernel).run() if found else kernel
