"""Hash jaxprs and kernels by their structure, to the same digest in every process.

Each object is described in plain Python values, which `marshal` writes with their types and bits.
A tuple stands for a tuple, and a list for anything else. An object that compares by identity, such
as a jaxpr or a value of the IR, gets a number and is described once, so the time is linear.
"""

import dataclasses
import enum
import functools
import hashlib
import itertools
import marshal
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, Params, PyTreeDef, Traceback, core
from jaxext._compiler.frontend import keys
from jaxext._compiler.frontend.reader import specialize, trace
from jaxext._compiler.ir.nodes import KernelIR, PrimitiveOp, Value
from jaxext._compiler.ir.primitive import MARKERS, BoundPrimitive, is_key, raw

#: A fact about an equation, or an object in it that a result may refer to.
Note = Callable[[Eqn], object]

_MARKERS = frozenset(MARKERS)
_PLAIN = {type(None), bool, int, float, complex, str, bytes}
#: Parameters that the compiler neither calls nor looks into. Most serve only transformations.
_UNREAD = {
    *("bwd", "fwd_jaxpr_thunk", "jvp_jaxpr_fun", "out_trees", "policy", "routine"),
    *("callback", "computation", "devices", "in_tree", "srcs"),
}
#: Attributes that say nothing of their own, and differ between processes.
_IGNORED = {"__weakref__", "_hash", "_stripped_weak_type", "serial"}
#: The state of the classes of JAX's that do not keep it in plain attributes.
_ATTRIBUTES = {
    "AbstractMesh": ("axis_names", "axis_sizes", "axis_types"),
    "Device": ("platform", "id"),
    "Mesh": ("axis_names", "axis_sizes", "axis_types"),
    "NamedSharding": ("mesh", "spec", "memory_kind"),
    "SingleDeviceSharding": ("device_set", "memory_kind"),
}


def _bytes(description: Any) -> bytes:
    return marshal.dumps(description, 2)  # Later formats depend on which objects are shared.


def _name(x: Any) -> str:
    return f"{x.__module__}.{x.__qualname__}"


def _is_versioned(x: Any) -> bool:
    """Whether the versions in a key settle what a class or a function does."""
    return x.__module__.partition(".")[0] in ("abc", "builtins", "jax", "jaxext", "typing")


def _foreign_definition(primitive: core.Primitive) -> Callable | None:
    """The function that another library lowers its primitive as."""
    inner = found = _compat.lowered_function(primitive)
    while isinstance(inner, functools.partial):
        inner = inner.func
    is_known = isinstance(inner, types.FunctionType) and _is_versioned(inner)
    return None if is_known else found


@functools.cache
def _layout(cls: type) -> tuple[list[str], set[str]]:
    """The slots of a class, and the attributes that are not part of an object's state."""
    bases = cls.__mro__[:-1]
    # A base that is written in C has state that no attribute shows.
    if not all(_is_versioned(base) and base.__module__ != "builtins" for base in bases):
        raise TypeError(f"The state of a {_name(cls)} is not known.")
    members = [item for base in bases for item in vars(base).items()]
    ignored = _IGNORED | {name for name, x in members if isinstance(x, functools.cached_property)}
    slots = [name for base in bases for name in vars(base).get("__slots__", ())]
    return [name for name in slots if name not in ignored], ignored


def _identity(part: object) -> Hashable:
    """What a part has in common with the copies that flattening a jaxpr makes of it."""
    if isinstance(part, Eqn):
        return part.primitive, id(part.params), part.ctx, *(x.aval for x in part.outvars)
    if isinstance(part, core.Literal):
        return id(part.val), part.aval
    return id(part)


class Fingerprint:
    """The digest of an object, and the `parts` inside it that a stored result may refer to.

    Where two digests are equal, the parts at each position play the same role. They are equations,
    the types of their results, literals, constants as literals, and whatever has no description.
    It raises an error unless it understands all of the object.
    """

    def __init__(self, subject: object, note: Note | None) -> None:
        self.parts: list[object] = []
        self._note = note
        self._tokens: dict[int, list[object]] = {}
        self._alive: list[object] = []  # So that no other object takes an id in `_tokens`.
        self._unread: dict[int, int] = {}
        self._numbered: list[object] = []
        total = hashlib.sha256(_bytes(self._token(subject)))
        for x in self._numbered:  # It grows meanwhile.
            total.update(_bytes(self._describe(x)))
        self.digest = total.hexdigest()

    @functools.cached_property
    def _positions(self) -> dict[Hashable, int]:
        return {_identity(part): k for k, part in enumerate(self.parts)}

    def position(self, part: object) -> int:
        """It raises `KeyError` for an object that is not from the subject."""
        return self._positions[_identity(part)]

    def _token(self, x: Any) -> object:
        """What stands for an object in the description of another."""
        if known := self._tokens.get(id(x)):
            return known
        if type(x) in _PLAIN:
            return x
        if type(x) is tuple:
            return tuple(map(self._token, x))
        if type(x) is Traceback:  # It goes only into messages, and those are never stored.
            return None
        self._alive.append(x)
        if type(x).__hash__ is object.__hash__:
            self._tokens[id(x)] = [len(self._numbered)]
            self._numbered.append(x)
        else:
            self._tokens[id(x)] = [hashlib.sha256(_bytes(self._describe(x))).digest()]
        return self._tokens[id(x)]

    def _unread_token(self, x: object) -> object:
        """Only the type of an object, and which others are the same object."""
        if type(x) in _PLAIN:
            return x
        if type(x) is tuple:
            return tuple(map(self._unread_token, x))
        if id(x) not in self._unread:
            self._unread[id(x)] = len(self.parts)
            self.parts.append(x)
        return [_name(type(x)), self._unread[id(x)]]

    def _describe(self, x: Any) -> object:
        return _name(type(x)), self._state(x)

    def _state(self, x: Any) -> object:
        token = self._token
        if isinstance(x, PrimitiveOp):
            return self._call(x.fn, x.args), token(x.fn.keys), token(x.args), token(x.results)
        if _compat.is_jaxpr(x):
            return self._jaxpr(x)
        if isinstance(x, enum.Enum):
            return x.name, token(x.value)
        if isinstance(x, (tuple, list)):
            return token(tuple(x))
        if isinstance(x, (set, frozenset)):
            return sorted(_bytes(token(item)) for item in x)
        if isinstance(x, dict):
            return token(tuple(x.items()))
        if isinstance(x, np.dtype):
            return x.name, x.descr
        if isinstance(x, (int, float, complex, np.generic)) or hasattr(x, "__array__"):
            return self._array(x)
        if isinstance(x, PyTreeDef):
            return token((x.num_leaves, x.node_data(), *x.children()))
        if callable(x) and hasattr(x, "__qualname__"):
            is_global = getattr(sys.modules[x.__module__], x.__qualname__, None) is x
            if _is_versioned(x) and (is_global or isinstance(x, type)):
                return _name(x)
            raise TypeError(f"What {_name(x)} does is not known.")
        if isinstance(x, KernelIR) and x.settled:  # Its other buffers are gone, and have no order.
            x = dataclasses.replace(x, settled=x.settled & x.arguments)
        if names := _ATTRIBUTES.get(type(x).__name__):
            return [token(getattr(x, name)) for name in names]
        slots, ignored = _layout(type(x))
        state = {name: getattr(x, name, None) for name in slots} | getattr(x, "__dict__", {})
        return [(name, token(value)) for name, value in state.items() if name not in ignored]

    def _array(self, x: Any) -> object:
        if isinstance(x, float):  # The commonest literal, by a shorter way.
            return float(x)
        if not isinstance(x, (int, complex, np.ndarray, np.generic)) and is_key(x.dtype):
            return self._token(x.dtype), self._array(raw(x))
        array = np.asarray(x)
        if array.dtype.hasobject:
            raise TypeError("An array of objects holds addresses.")
        bits = hashlib.sha256(array.tobytes()).digest() if array.ndim else array.tobytes()
        return self._token(array.dtype), array.shape, bits

    def _params(self, params: Params) -> dict[str, object]:
        found = dict(params)
        for name, x in params.items():
            if type(x) not in _PLAIN:
                found[name] = self._unread_token(x) if name in _UNREAD else self._token(x)
        return found

    def _call(self, fn: BoundPrimitive, args: Sequence[Value]) -> object:
        definition = _foreign_definition(fn.primitive)
        if not (fn.is_marker or definition):
            return fn.name, self._params(fn.params)
        # The compiler imports this very trace of another library's code, whatever that has read.
        body = trace(fn.implement if fn.is_marker else specialize(fn.through, definition), *args)
        return fn.name, self._unread_token(tuple(fn.params.items())), self._token(body)

    def _equation(self, eqn: Eqn) -> object:
        """All but its variables."""
        if eqn.primitive.name in _MARKERS or _foreign_definition(eqn.primitive):
            args = [Value(*keys.raw_type(x.aval)) for x in eqn.invars]
            call = self._call(BoundPrimitive(eqn), args)
        else:
            call = eqn.primitive.name, self._params(eqn.params) if eqn.params else None
        effects = sorted(_name(type(x)) for x in eqn.effects) if eqn.effects else None
        note = self._note(eqn) if self._note else None
        note = note and self._unread_token(note)
        return call, effects, note, self._token(eqn.ctx), len(eqn.invars), len(eqn.outvars)

    def _jaxpr(self, jaxpr: Jaxpr) -> object:
        """Each kind of thing goes in one list, which is much faster than a list per equation."""
        body, consts = _compat.open_jaxpr(jaxpr)
        defined = [*body.constvars, *body.invars, *(x for eqn in body.eqns for x in eqn.outvars)]
        used = [*(x for eqn in body.eqns for x in eqn.invars), *body.outvars]
        numbers = dict(zip(defined, itertools.count()))
        avals = [x.aval for x in defined]
        literals = list(map(core.Literal, consts, avals))
        literals += [x for x in used if type(x) is core.Literal]
        self.parts += [*body.eqns, *avals, *literals]
        return (
            (len(consts), len(body.constvars), len(body.invars)),
            list(map(self._token, avals)),
            [None if type(x) is core.Literal else numbers[x] for x in used],
            [(self._token(x.aval), self._array(x.val)) for x in literals],
            list(map(self._equation, body.eqns)),
        )
