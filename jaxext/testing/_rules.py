"""One check for each rule, and the function that runs them all."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxext._compat import core, equations
from jaxext._compiler.backends.choice import use_backend
from jaxext.testing import _compare
from jaxext.testing._compare import Problems, Tolerance
from jaxext.testing._subject import Arrays, Function, Subject, magnitude

#: Tangents, cotangents, and what a transpose made of those cotangents.
_Vectors = tuple[Arrays, Arrays, Arrays]

_BATCH = 3
_BACKENDS = ("debug", "xla", "cpu")


def _push(function: Function) -> Callable[[Arrays, Arrays], PyTree]:
    return jax.jit(lambda xs, dots: jax.jvp(function, (list(xs),), (list(dots),)))


def _pull(function: Function) -> Callable[[Arrays, Arrays], PyTree]:
    def run(xs: Arrays, cotangents: Arrays) -> PyTree:
        outs, pullback = jax.vjp(function, list(xs))
        return outs, pullback(list(cotangents))[0]

    return jax.jit(run)


class _Checks:
    """Each public method yields the problems that it finds with one rule."""

    def __init__(self, subject: Subject, reference: Any, tolerance: Tolerance) -> None:
        self._subject, self._reference, self._tolerance = subject, reference, tolerance
        self._differ = functools.partial(_compare.mismatches, tolerance=tolerance)
        self.differentiable = bool(subject.varied and subject.smooth)
        self._point = [subject.inputs[i] for i in subject.varied]
        self._values = [subject.outputs[i] for i in subject.smooth]
        self._tangents = [subject.direction(x) for x in self._point]
        self._cotangents = [subject.cotangent(x) for x in self._values]
        self._value_names = [subject.output_names[i] for i in subject.smooth]
        self._tangent_names = [f"the tangent of {name}" for name in self._value_names]
        self._cotangent_names = [
            f"the cotangent of {subject.input_names[i]}" for i in subject.varied
        ]
        self._scales = [magnitude(x) for x in self._values]
        self._slopes = [sum(self._scales) / magnitude(t) for t in self._tangents]
        self._pushed, self._pulled = _push(self._function()), _pull(self._function())

    def _function(self, function: Any = None) -> Function:
        return self._subject.differentiable(self._subject.varied, function)

    def _same_values(self, values: Arrays) -> Problems:
        return self._differ(self._value_names, values, self._values, "a plain call")

    def _same_tangents(self, found: Arrays, wanted: Arrays, source: str) -> Problems:
        return self._differ(self._tangent_names, found, wanted, source, scales=self._scales)

    def _same_cotangents(self, found: Arrays, wanted: Arrays, source: str) -> Problems:
        return self._differ(self._cotangent_names, found, wanted, source, scales=self._slopes)

    def _adjoint(
        self, names: Sequence[str], pushed: Callable, point: Arrays, vectors: _Vectors
    ) -> Problems:
        scale = sum(magnitude(x) * x.size**0.5 for x in self._values)
        return _compare.against_adjoint(
            names, lambda tangents: pushed(point, tangents)[1], *vectors, self._tolerance, scale
        )

    def reference(self) -> Problems:
        subject, source = self._subject, "the reference"
        if self._reference is None:
            return
        wanted = subject.flat(self._reference)(subject.inputs)
        yield from self._differ(subject.output_names, subject.outputs, wanted, source)
        if not self.differentiable or len(wanted) != len(subject.outputs):
            return
        try:
            _, wanted = _push(self._function(self._reference))(self._point, self._tangents)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError):
            return  # A reference in NumPy has values only.
        yield from self._same_tangents(self._pushed(self._point, self._tangents)[1], wanted, source)

    def jit(self) -> Problems:
        subject = self._subject
        found = jax.jit(subject.flat())(subject.inputs)
        return self._differ(subject.output_names, found, subject.outputs, "an eager call")

    def jvp(self) -> Problems:
        """Each input alone, so that the others are symbolic zeros, and then all together."""
        subject, count = self._subject, len(self._point)
        whole = jax.jit(self._function())
        for group in [[k] for k in range(count) if count > 1] + [list(range(count))]:
            point, tangents = ([xs[k] for k in group] for xs in (self._point, self._tangents))
            part = subject.differentiable([subject.varied[k] for k in group])
            values, found = (self._pushed if len(group) == count else _push(part))(point, tangents)
            yield from self._same_values(values)
            along = ", ".join(subject.input_names[subject.varied[k]] for k in group)
            names = [f"{name} along {along}" for name in self._tangent_names]
            direction = [
                t if k in group else jnp.zeros_like(t) for k, t in enumerate(self._tangents)
            ]
            yield from _compare.against_differences(
                names, whole, self._point, direction, found, self._tolerance, self._scales
            )

    def transpose(self) -> Problems:
        values, pulled = self._pulled(self._point, self._cotangents)
        yield from self._same_values(values)
        vectors = self._tangents, self._cotangents, pulled
        yield from self._adjoint(self._cotangent_names, self._pushed, self._point, vectors)

    def linearize(self) -> Problems:
        @jax.jit
        def run(xs: Arrays, tangents: Arrays) -> PyTree:
            values, linear = jax.linearize(self._function(), xs)
            return values, linear(tangents)

        values, found = run(self._point, self._tangents)
        yield from self._same_values(values)
        yield from self._same_tangents(found, self._pushed(self._point, self._tangents)[1], "jvp")

    def second_order(self) -> Problems:
        """Check the JVP and the transpose of the backward pass, in its inputs and cotangents."""
        subject, count = self._subject, len(self._point)

        def backward(xs: Arrays) -> Arrays:
            return self._pulled(xs[:count], xs[count:])[1]

        point = [*self._point, *self._cotangents]
        tangents = [*self._tangents, *map(subject.cotangent, self._values)]
        pushed = _push(backward)
        gradients, found = pushed(point, tangents)
        names = [f"the tangent of {name}" for name in self._cotangent_names]
        scales = [magnitude(g) + slope for g, slope in zip(gradients, self._slopes, strict=True)]
        yield from _compare.against_differences(
            names, backward, point, tangents, found, self._tolerance, scales
        )
        weights = [subject.cotangent(g) * t for g, t in zip(gradients, self._tangents, strict=True)]
        _, pulled = _pull(backward)(point, weights)
        names = [*self._cotangent_names, *(f"the cotangent of {n}" for n in self._value_names)]
        names = [f"the second derivative in {name}" for name in names]
        yield from self._adjoint(names, pushed, point, (tangents, weights, pulled))

    def vmap(self) -> Problems:
        """Each input alone on each of its axes, and then all together."""
        subject = self._subject
        inputs, one = subject.inputs, jax.jit(subject.flat())
        variants = [[subject.variant(x, n) for n in range(_BATCH)] for x in inputs]
        mappings = [{i: axis} for i, x in enumerate(inputs) for axis in range(x.ndim + 1)]
        mappings += [{i: i % (x.ndim + 1) for i, x in enumerate(inputs)}] * (len(inputs) > 1)
        for mapping in mappings:
            rows = [
                one([variants[i][n * (i in mapping)] for i in range(len(inputs))])
                for n in range(_BATCH)
            ]
            axes = [mapping.get(i) for i in range(len(inputs))]
            args = [
                x if a is None else jnp.stack(v, a)
                for x, v, a in zip(inputs, variants, axes, strict=True)
            ]
            found = jax.jit(jax.vmap(subject.flat(), (axes,)))(args)
            over = " and ".join(f"axis {a} of {subject.input_names[i]}" for i, a in mapping.items())
            names = [f"{name}, mapped over {over}," for name in subject.output_names]
            wanted = [jnp.stack(x) for x in zip(*rows, strict=True)]
            yield from self._differ(names, found, wanted, "a loop")

    def checkpoint(self) -> Problems:
        values, found = _pull(jax.checkpoint(self._function()))(self._point, self._cotangents)
        yield from self._same_values(values)
        _, wanted = self._pulled(self._point, self._cotangents)
        yield from self._same_cotangents(found, wanted, "vjp without checkpoint")

    def backends(self) -> Problems:
        subject, results = self._subject, {}
        eqns = equations(jax.make_jaxpr(subject.flat())(subject.inputs))
        if not any(eqn.primitive.name in ("kernel_call", "kernel_tangent") for eqn in eqns):
            return
        for name in _BACKENDS:
            try:
                with use_backend(name):
                    results[name] = jax.block_until_ready(self._everything())
            except Exception as error:
                yield f"`{name}` {_raised(error)}"
        first = next(iter(results), None)
        for name, (values, tangents, cotangents) in list(results.items())[1:]:
            wanted, source = results[first], f"`{first}`"
            problems = [*self._differ(subject.output_names, values, wanted[0], source)]
            problems += self._same_tangents(tangents, wanted[1], source)
            problems += self._same_cotangents(cotangents, wanted[2], source)
            yield from (f"on `{name}`, {problem}" for problem in problems)

    def _everything(self) -> tuple[Arrays, Arrays, Arrays]:
        values = jax.jit(self._subject.flat())(self._subject.inputs)
        if not self.differentiable:
            return values, [], []
        tangents = _push(self._function())(self._point, self._tangents)[1]
        return values, tangents, _pull(self._function())(self._point, self._cotangents)[1]


_DERIVATIVES = ("jvp", "transpose", "linearize", "second order", "checkpoint")
_RULES = ("reference", "jit", *_DERIVATIVES, "vmap", "backends")


def _raised(error: Exception) -> str:
    lines = [*str(error).strip().splitlines()[:1], *getattr(error, "__notes__", [])[:1]]
    return f"raised {type(error).__name__}: " + " ".join(x for x in lines if "-----" not in x)


def check_rules(
    fn: Callable | core.Primitive,
    args: Sequence[PyTree],
    *,
    reference: Callable | None = None,
    skip: Collection[str] = (),
    rtol: float | None = None,
    atol: float = 0.0,
) -> None:
    """Check `fn(*args)` under each transformation, and raise one `AssertionError` that names every
    rule that fails, with its worst element.

    ```python
    from jaxext.testing import check_rules

    check_rules(jnp.cumsum, (jnp.arange(4.0),), reference=lambda x: jnp.tri(4) @ x)
    ```

    Args:
        fn: A function, a kernel or a primitive.
        args: Its arguments, which may be pytrees and may hold refs. The refs are left unchanged.
        reference: A function that should give the same values and, if JAX can trace it, tangents.
        skip: Checks to leave out, among "reference", "jit", "jvp", "transpose", "linearize",
            "second order", "checkpoint", "vmap" and "backends".
        rtol: The relative tolerance. By default it suits the coarsest type among the arrays.
        atol: An absolute tolerance, for results that are all rounding error.
    """
    function = fn.bind if isinstance(fn, core.Primitive) else fn
    skip = [skip] if isinstance(skip, str) else skip
    if not callable(function):
        raise TypeError(f"check_rules: `fn` must be a function or a primitive, but it is {fn!r}.")
    if not isinstance(args, tuple | list):
        raise TypeError("check_rules: `args` must be a tuple. For one argument, write `(x,)`.")
    if unknown := [name for name in skip if name not in _RULES]:
        raise ValueError(f"check_rules: `skip` holds {unknown}. Choose among {_RULES}.")
    subject = Subject(function, args)
    if not subject.outputs:
        raise ValueError("check_rules: `fn` returns no arrays, so there is nothing to check.")
    tolerance = Tolerance.choose([*subject.inputs, *subject.outputs], rtol, atol)
    checks, report, first_error = _Checks(subject, reference, tolerance), [], None
    for rule in _RULES:
        if rule in skip or (rule in _DERIVATIVES and not checks.differentiable):
            continue
        problems = []
        try:
            problems.extend(getattr(checks, rule.replace(" ", "_"))())
        except Exception as error:
            first_error = first_error or error
            problems.append(_raised(error))
        if problems:
            report.append((rule, list(dict.fromkeys(problems))))
    if report:
        name = getattr(fn, "__name__", None) or getattr(fn, "name", None) or type(fn).__name__
        lines = [f"`{name}` fails these rules: {', '.join(rule for rule, _ in report)}"]
        for rule, problems in report:
            lines += [f"  {rule}: {problem}" for problem in problems[:3]]
            lines += [f"  {rule}: and {len(problems) - 3} more"] * (len(problems) > 3)
        raise AssertionError("\n".join(lines)) from first_error
