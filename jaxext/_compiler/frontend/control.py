"""Import JAX's loops and branches."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxext import _compat
from jaxext._compat import core
from jaxext._compiler.frontend import keys
from jaxext._compiler.frontend.blocks import row_of
from jaxext._compiler.ir.builder import Builder
from jaxext._compiler.ir.nodes import I32, Value
from jaxext._compiler.ir.source import source_line

if TYPE_CHECKING:
    from jaxext._compiler.frontend.importer import Importer


def _values(items: Sequence[Any], refs: Sequence[Any], source: Any) -> list[Value]:
    """The items that are not refs. A ref is known statically, so each must be that in `refs`."""
    if any(x != ref for x, ref in zip(items, refs, strict=True) if not isinstance(x, Value)):
        raise NotImplementedError(
            f"The loop at {source_line(source)} picks a ref at run time. Return each ref "
            "in the place where it came in, or index one larger ref, as in `both.at[i % 2]`."
        )
    return [x for x in items if isinstance(x, Value)]


def _with_refs(values: Sequence[Value], refs: Sequence[Any]) -> list[Any]:
    """The inverse of `_values`."""
    rest = iter(values)
    return [next(rest) if isinstance(x, Value) else x for x in refs]


class _Carries:
    """A loop's carries, less refs and counters, which are functions of the iteration's number."""

    def __init__(self, b: Builder, body: Any, first: int, inits: Sequence[Value]) -> None:
        jaxpr, _ = _compat.open_jaxpr(body)
        makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self.b, self.inits, self.steps, self.source = b, inits, {}, b.source
        for k, (var, out) in enumerate(zip(jaxpr.invars[first:][: len(inits)], jaxpr.outvars)):
            eqn = None if isinstance(out, core.Literal) else makers.get(out)
            if out is var or not isinstance(inits[k], Value):
                self.steps[k] = 0
            elif eqn and eqn.primitive.name == "add" and inits[k].dtype.kind in "iu":
                x, step = eqn.invars
                if x is var and isinstance(step, core.Literal) and not inits[k].shape:
                    self.steps[k] = int(step.val)

    def rest(self, carries: Sequence[Value]) -> list[Value]:
        _values(carries, self.inits, self.source)
        return [x for k, x in enumerate(carries) if k not in self.steps]

    def all(self, i: Value, rest: Sequence[Value]) -> list[Value]:
        b, others, carries = self.b, iter(rest), []
        for k, x in enumerate(self.inits):
            if step := self.steps.get(k):
                x = b.map("add", x, b.map("mul", b.convert(i, x.dtype), step))
            carries.append(x if k in self.steps else next(others))
        return carries


def _scan(importer: "Importer", eqn: Any, args: list[Any]) -> Sequence[Value]:
    b, body, length = importer.b, eqn.params["jaxpr"], eqn.params["length"]
    n_consts, n_carries = _compat.scan_counts(eqn)
    consts, xs = args[:n_consts], args[n_consts + n_carries :]
    carries = _Carries(b, body, n_consts, args[n_consts : n_consts + n_carries])
    if any(isinstance(var.aval, _compat.AbstractRef) for var in eqn.outvars[n_carries:]):
        raise TypeError(
            f"The scan at {source_line(b.source)} stacks a ref. Return its values, as `ref[...]`."
        )
    sources = [b.snapshot(x) if isinstance(x, Value) else x for x in xs]
    ys = [b.alloc("stack", *keys.raw_type(v.aval), zeroed=False) for v in eqn.outvars[n_carries:]]

    def step(i: Value, rest: Sequence[Value]) -> list[Value]:
        at = [b.map("sub", length - 1, i) if eqn.params["reverse"] else i]
        slices = [
            b.load(b.row(source, at)) if isinstance(x, Value) else row_of(b, source, at[0])
            for x, source in zip(xs, sources, strict=True)
        ]
        out = importer.run(body, [*consts, *carries.all(i, rest), *slices])
        for stack, y in zip(ys, out[n_carries:]):
            b.store(b.row(stack, at), y)
        return carries.rest(out[:n_carries])

    rest = b.loop(length, carries.rest(carries.inits), step)
    return [*carries.all(b.const(length, I32), rest), *(b.load(b.whole(y)) for y in ys)]


def _trip_count(
    importer: "Importer", cond: Any, args: Sequence[Any], carries: _Carries
) -> Value | None:
    """The count of a loop that runs while a counter is below a limit that cannot change."""
    b, (jaxpr, _) = importer.b, _compat.open_jaxpr(cond)
    if not jaxpr.eqns or jaxpr.constvars:
        return None
    *before, test = jaxpr.eqns
    if test.primitive.name not in ("lt", "gt") or jaxpr.outvars[0] is not test.outvars[0]:
        return None
    counter, limit = test.invars if test.primitive.name == "lt" else test.invars[::-1]
    state = jaxpr.invars[len(args) - len(carries.inits) :]
    steps = {id(var): carries.steps.get(k) for k, var in enumerate(state)}
    for var, x in zip(jaxpr.invars, args):
        if not isinstance(x, Value) and getattr(x, "buffer", x) not in importer.read_only:
            steps[id(var)] = None
    used = [limit, *(var for eqn in before for var in eqn.invars)]
    if steps.get(id(counter)) != 1 or any(steps.get(id(var), 0) != 0 for var in used):
        return None
    (shape, dtype), (limit_shape, _) = keys.raw_type(counter.aval), keys.raw_type(limit.aval)
    only_reads = all(isinstance(effect, _compat.ReadEffect) for effect in jaxpr.effects)
    if not only_reads or dtype.kind != "i" or dtype.itemsize < 4 or shape or limit_shape:
        return None
    low, high = importer.run(jaxpr.replace(eqns=before, outvars=[counter, limit]), args)
    return b.map("max", b.map("sub", b.map("max", high, low), low), 0)


def _while(importer: "Importer", eqn: Any, args: list[Any]) -> Sequence[Value]:
    b, cond, body = importer.b, eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    n_cond, n_body = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    cond_consts, consts, inits = args[:n_cond], args[n_cond:][:n_body], args[n_cond + n_body :]
    carries = _Carries(b, body, n_body, inits)
    if count := _trip_count(importer, cond, [*cond_consts, *inits], carries):

        def step(i: Value, rest: Sequence[Value]) -> list[Value]:
            return carries.rest(importer.run(body, [*consts, *carries.all(i, rest)]))

        return carries.all(count, b.loop(count, carries.rest(inits), step))

    def tested(state: Sequence[Value]) -> list[Value]:
        """The state behind the loop's flag. Under `vmap`, each element has a condition."""
        (go,) = importer.run(cond, [*cond_consts, *_with_refs(state, inits)])
        return [b.reduce("or", go, range(len(go.shape))), go, *state]

    def advance(i: Value, flagged: Sequence[Value]) -> list[Value]:
        _, go, *state = flagged
        new = importer.run(body, [*consts, *_with_refs(state, inits)])
        new = _values(new, inits, carries.source)
        if go.shape:
            axes = range(len(go.shape))
            new = [b.select(b.broadcast(go, x.shape, axes), x, old) for x, old in zip(new, state)]
        return tested(new)

    first = tested(_values(inits, inits, carries.source))
    return _with_refs(b.loop(None, first, advance)[2:], inits)


def _cond(importer: "Importer", eqn: Any, args: list[Any]) -> Sequence[Value]:
    b, branches, (which, *operands) = importer.b, eqn.params["branches"], args
    if platforms := eqn.params.get("branches_platforms"):
        portable = next((i for i, names in enumerate(platforms) if not names or "cpu" in names), 0)
        return importer.run(branches[portable], operands)

    def choose(low: int, high: int) -> Sequence[Value]:
        if high - low == 1:
            return importer.run(branches[low], operands)
        middle, cast = (low + high) // 2, which.made_by("map", "convert")
        is_bool = len(branches) == 2 and cast and cast.args[0].dtype == bool
        upper = cast.args[0] if cast and is_bool else b.map("ge", which, middle)
        return b.branch(upper, lambda: choose(middle, high), lambda: choose(low, middle))

    return choose(0, len(branches))


RULES = {"scan": _scan, "while": _while, "cond": _cond}
