"""Import JAX's loops and branches."""

from collections.abc import Sequence

import numpy as np

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._compiler.frontend import keys
from jaxext._compiler.frontend.blocks import row_of
from jaxext._compiler.frontend.reader import ImportRule, Item, Reader, as_values
from jaxext._compiler.ir.builder import UNBOUNDED, Builder, Values
from jaxext._compiler.ir.nodes import Value
from jaxext._compiler.ir.source import source_line
from jaxext._compiler.ir.types import BOOL, I32, I64, U32


class _Carries:
    """A loop's carries. The IR's loop has only the `rest`: not refs, which are known statically,
    nor the counters, which are functions of the iteration's number."""

    def __init__(self, b: Builder, body: Jaxpr, first: int, inits: Sequence[Item]) -> None:
        jaxpr, _ = _compat.open_jaxpr(body)
        makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self.b, self.inits, self.source = b, inits, b.source
        self.steps: dict[int, int] = {}
        for k, init in enumerate(inits):
            var, out = jaxpr.invars[first + k], jaxpr.outvars[k]
            eqn = None if isinstance(out, core.Literal) else makers.get(out)
            if out is var or not isinstance(init, Value):
                self.steps[k] = 0
            elif eqn and eqn.primitive.name == "add" and init.dtype.kind in "iu":
                x, step = eqn.invars
                if x is var and isinstance(step, core.Literal) and not init.shape:
                    self.steps[k] = int(step.val)

    def rest(self, carries: Sequence[Item]) -> list[Value]:
        pairs = zip(carries, self.inits, strict=True)
        if any(x != init for x, init in pairs if not isinstance(x, Value)):
            raise NotImplementedError(
                f"The loop at {source_line(self.source)} picks a ref at run time. Return each ref "
                "in the place where it came in, or index one larger ref, as in `both.at[i % 2]`."
            )
        return as_values([x for k, x in enumerate(carries) if k not in self.steps])

    def all(self, i: Value, rest: Values) -> list[Item]:
        b, others, carries = self.b, iter(rest), []
        for k, x in enumerate(self.inits):
            if (step := self.steps.get(k)) and isinstance(x, Value):
                x = b.map("add", x, b.map("mul", b.convert(i, x.dtype), step))
            carries.append(x if k in self.steps else next(others))
        return carries

    def drop_counters(self) -> None:
        """Carry the counters after all, for a loop whose iterations are not counted."""
        self.steps = {k: step for k, step in self.steps.items() if not step}


def _scan(reader: Reader, eqn: Eqn, args: list[Item]) -> Sequence[Item]:
    b, body, length = reader.b, eqn.params["jaxpr"], eqn.params["length"]
    n_consts, n_carries = _compat.scan_counts(eqn)
    consts, xs = args[:n_consts], args[n_consts + n_carries :]
    carries = _Carries(b, body, n_consts, args[n_consts : n_consts + n_carries])
    if any(isinstance(var.aval, _compat.AbstractRef) for var in eqn.outvars[n_carries:]):
        raise TypeError(
            f"The scan at {source_line(b.source)} stacks a ref. Return its values, as `ref[...]`."
        )
    count = b.const(length, next(t for t in (I32, U32, I64) if length <= np.iinfo(t).max))
    sources = {x: b.snapshot(x) for x in xs if isinstance(x, Value)}
    ys = [b.alloc("stack", *keys.raw_type(v.aval), zeroed=False) for v in eqn.outvars[n_carries:]]

    def step(i: Value, rest: Values) -> Values:
        at = b.map("sub", length - 1, i) if eqn.params["reverse"] else i
        slices = [
            b.load(b.row(sources[x], [at])) if isinstance(x, Value) else row_of(b, x, at)
            for x in xs
        ]
        out = reader.run(body, [*consts, *carries.all(i, rest), *slices])
        for stack, y in zip(ys, as_values(out[n_carries:]), strict=True):
            b.store(b.row(stack, [at]), y)
        return carries.rest(out[:n_carries])

    rest = b.loop(count, carries.rest(carries.inits), step)
    return [*carries.all(count, rest), *(b.load(b.whole(y)) for y in ys)]


def _trip_count(
    reader: Reader, cond: Jaxpr, args: Sequence[Item], carries: _Carries
) -> Value | None:
    """The count of a loop that runs while a counter is below a limit that cannot change."""
    jaxpr, _ = _compat.open_jaxpr(cond)
    if not jaxpr.eqns or jaxpr.constvars:
        return None
    *before, test = jaxpr.eqns
    if test.primitive.name not in ("lt", "gt") or jaxpr.outvars[0] is not test.outvars[0]:
        return None
    counter, limit = test.invars if test.primitive.name == "lt" else test.invars[::-1]
    state = jaxpr.invars[len(args) - len(carries.inits) :]
    steps = {id(var): carries.steps.get(k) for k, var in enumerate(state)}
    for var, x in zip(jaxpr.invars, args, strict=True):
        if not isinstance(x, Value) and getattr(x, "buffer", x) not in reader.read_only:
            steps[id(var)] = None
    used = [limit, *(var for eqn in before for var in eqn.invars)]
    if steps.get(id(counter)) != 1 or any(steps.get(id(var), 0) != 0 for var in used):
        return None
    (shape, dtype), (limit_shape, _) = keys.raw_type(counter.aval), keys.raw_type(limit.aval)
    only_reads = all(isinstance(effect, _compat.ReadEffect) for effect in jaxpr.effects)
    if not only_reads or dtype.kind != "i" or dtype.itemsize < 4 or shape or limit_shape:
        return None
    low, high = as_values(reader.run(jaxpr.replace(eqns=before, outvars=[counter, limit]), args))
    return _distance(reader.b, low, high)


def _distance(b: Builder, low: Value, high: Value) -> Value:
    """`max(high - low, 0)`. Where that may not fit in the signed type, it is unsigned."""
    difference = b.map("sub", b.map("max", high, low), low)
    if high.bounds[1] - low.bounds[0] <= np.iinfo(low.dtype).max:
        return b.map("max", difference, 0)
    if low.dtype == I32:
        return b.convert(difference, U32)
    # No loop of 2**63 iterations ends, so to stop there changes nothing.
    return b.map("max", b.select(b.map("lt", difference, 0), 2**63 - 1, difference), 0)


def _while(reader: Reader, eqn: Eqn, args: list[Item]) -> Sequence[Item]:
    b, cond, body = reader.b, eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    n_cond, n_body = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    cond_consts, consts, inits = args[:n_cond], args[n_cond:][:n_body], args[n_cond + n_body :]
    carries = _Carries(b, body, n_body, inits)

    def step(i: Value, rest: Values) -> Values:
        return carries.rest(reader.run(body, [*consts, *carries.all(i, rest)]))

    if count := _trip_count(reader, cond, [*cond_consts, *inits], carries):
        return carries.all(count, b.loop(count, carries.rest(inits), step))
    carries.drop_counters()
    unused = b.const(0, I32)

    def tested(rest: Values) -> list[Value]:
        """The carries of the IR's loop: its flag, the test of each element, and the state."""
        (go,) = as_values(reader.run(cond, [*cond_consts, *carries.all(unused, rest)]))
        return [*reader.test(go), *rest]

    def advance(i: Value, flagged: Values) -> Values:
        _, go, *rest = flagged
        new = step(i, rest)
        if go.shape:
            masks = [b.broadcast(go, x.shape, range(len(go.shape))) for x in new]
            new = [b.select(*choice) for choice in zip(masks, new, rest, strict=True)]
        return tested(new)

    found = b.loop(UNBOUNDED, tested(carries.rest(inits)), advance, conditional=True)
    return carries.all(unused, found[2:])


def portable_branch(platforms: Sequence[Sequence[str] | None]) -> int:
    """Which branch of `lax.platform_dependent` a kernel takes."""
    return next((i for i, names in enumerate(platforms) if not names or "cpu" in names), 0)


def _cond(reader: Reader, eqn: Eqn, args: list[Item]) -> Sequence[Item]:
    b, branches = reader.b, eqn.params["branches"]
    (which,), operands = as_values(args[:1]), args[1:]
    if platforms := eqn.params.get("branches_platforms"):
        return reader.run(branches[portable_branch(platforms)], operands)
    cast = which.args_of("convert")
    is_bool = len(branches) == 2 and cast and cast[0].dtype == BOOL

    def choose(low: int, high: int) -> Values:
        if high - low == 1:
            return as_values(reader.run(branches[low], operands))
        middle = (low + high) // 2
        upper = cast[0] if is_bool else b.map("ge", which, middle)
        return b.branch(upper, lambda: choose(middle, high), lambda: choose(low, middle))

    return choose(0, len(branches))


RULES: dict[str, ImportRule] = {"scan": _scan, "while": _while, "cond": _cond}
