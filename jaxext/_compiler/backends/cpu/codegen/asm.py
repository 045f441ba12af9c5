"""Write the text of an LLVM function: registers, vectors, loops and branches."""

import contextlib
import functools
import itertools
import math
import operator
import re
import struct
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jaxext._compiler.machine import Machine

_SCALAR_PARAMETER = re.compile(r"(i\d+|float|double) (%\w+)")


class Reg(NamedTuple):
    """A value for each lane. If `width` is 0, `text` is a scalar: lane k has `text + k * step`."""

    text: str
    scalar: str
    width: int = 0
    step: int = 0

    @property
    def type(self) -> str:
        return f"<{self.width} x {self.scalar}>" if self.width else self.scalar

    @property
    def suffix(self) -> str:
        """The type as it stands in the name of an intrinsic."""
        name = {"float": "f32", "double": "f64", "ptr": "p0"}.get(self.scalar, self.scalar)
        return f"v{self.width}{name}" if self.width else name

    @property
    def uniform(self) -> bool:
        return not self.width and not self.step

    @property
    def number(self) -> int | None:
        """The scalar, if it is an integer literal."""
        text = self.text
        return int(text) if text[0] != "%" and text.lstrip("-").isdigit() else None

    def stepping(self, step: int) -> "Reg":
        return self if step == self.step else Reg(self.text, self.scalar, self.width, step)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


@functools.cache
def scalar_type(dtype: np.dtype) -> str:
    """The type in a register. A narrow float is held as its bits."""
    if dtype == np.bool_:
        return "i1"
    return {"float32": "float", "float64": "double"}.get(dtype.name, f"i{8 * dtype.itemsize}")


@functools.lru_cache(maxsize=2**12)
def index(n: int, scalar: str = "i64") -> Reg:
    bits = int(scalar[1:])
    least = -(2 ** (bits - 1)) if bits > 1 else 0
    return Reg(str((n - least) % 2**bits + least), scalar)


def literal(value: np.typing.ArrayLike, dtype: DTypeLike) -> Reg:
    array = np.asarray(value, dtype)
    scalar = scalar_type(array.dtype)
    if scalar in ("float", "double"):
        return Reg(f"0x{struct.pack('>d', float(array)).hex()}", scalar)
    return index(int(array.view(f"u{array.itemsize}")), scalar)


def _integers(items: Sequence[int | None], scalar: str) -> Reg:
    """A lane that is `None` is never used."""
    lanes = (f"{scalar} poison" if k is None else str(index(k, scalar)) for k in items)
    return Reg(f"<{', '.join(lanes)}>", scalar, len(items))


class TooLong(Exception):
    """A function has more lines than its module allows."""


class Module:
    """What functions share. `exp` and its kin are called, unless it `inlines_maths` at each use.

    A `team` of so many threads shares its large loop nests. `on_written` is told of each function
    of the IR once it is complete.
    """

    def __init__(
        self,
        target: Machine,
        inlines_maths: bool,
        most_lines: float = math.inf,
        team: int = 1,
        on_written: Callable[["Function"], object] = lambda f: None,
    ) -> None:
        self.team, self.on_written = team, on_written
        self.target, self.inlines_maths, self.most_lines = target, inlines_maths, most_lines
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, None] = {}
        self._tables: dict[bytes, str] = {}

    def define(self, name: str, params: Sequence[str], attributes: str = "") -> "Function":
        f = self.functions[name] = Function(self, name, f"({', '.join(params)}) {attributes}")
        return f

    def table(self, data: bytes) -> Reg:
        """The address of some constant bytes."""
        return Reg(self._tables.setdefault(data, f"@table{len(self._tables)}"), "ptr")

    def tables(self, symbols: Container[str]) -> Iterator[str]:
        """The definitions of the tables among some symbols."""
        for data, name in self._tables.items():
            if name[1:] in symbols:
                escaped = ("\\" + data.hex("\\")) if data else ""
                yield f'{name} = private constant [{len(data)} x i8] c"{escaped}", align 64'


class Function:
    """The text of one function.

    Attributes:
        lanes: The vector width of the code that is being written.
        origins: For each address that is a fixed offset in a buffer of the call or in the arena,
            the slot of that and the offset in bytes.
        bounds: For some integer scalars by name, the least and the greatest value.
        selects: The vectors whose lanes a mask has picked from two others.
    """

    def __init__(self, module: Module, name: str, header: str) -> None:
        self.module, self.name, self.header, self.target = module, name, header, module.target
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.result: Reg | None = None
        self.lanes = 1
        self.origins: dict[Reg, tuple[int, int]] = {}
        self.bounds: dict[str, tuple[int, int]] = {}
        self.selects: set[Reg] = set()
        self.memo: dict[Hashable, Reg] = {}
        self._count = 0
        self._named = {x[1]: Reg(x[1], x[0]) for x in _SCALAR_PARAMETER.findall(header)}

    def signature(self) -> str:
        return f"{self.result.type if self.result else 'void'} @{self.name}{self.header} #0"

    def body(self) -> str:
        body = [line if line.endswith(":") else f"  {line}" for line in (*self.entry, *self.lines)]
        return "\n".join(["{", "entry:", *body, f"  ret {self.result or 'void'}", "}"])

    def fresh(self, stem: str) -> str:
        if len(self.lines) > self.module.most_lines:
            raise TooLong
        self._count += 1
        return f"{stem}{self._count}"

    def do(self, line: str) -> None:
        self.lines.append(line)

    def emit(self, instruction: str, scalar: str, width: int = 0) -> Reg:
        result = Reg(self.fresh("%v"), scalar, width)
        self.do(f"{result.text} = {instruction}")
        self._named[result.text] = result
        return result

    def named(self, text: str) -> Reg:
        """The register with a name. One that no instruction made is a parameter or an address."""
        return self._named.get(text) or Reg(text, "ptr")

    def pure(self, instruction: str, scalar: str, width: int = 0) -> Reg:
        if instruction not in self.memo:
            self.memo[instruction] = self.emit(instruction, scalar, width)
        return self.memo[instruction]

    def call(self, name: str, result: Reg | None, *args: Reg) -> Reg:
        """Call a function, whose result has the type of `result`."""
        type_ = result.type if result else "void"
        if name not in self.module.functions:
            declaration = f"declare {type_} @{name}({', '.join(x.type for x in args)})"
            self.module.declarations[declaration] = None
        instruction = f"call {type_} @{name}({', '.join(map(str, args))})"
        if result is None:
            self.do(instruction)
            return index(0)
        return self.emit(instruction, result.scalar, result.width)

    def intrinsic(self, name: str, *args: Reg) -> Reg:
        args = self.align(*args)
        return self.call(f"llvm.{name}.{args[0].suffix}", args[0], *args)

    def _as_lanes(self, x: Reg) -> Reg:
        """A scalar becomes a vector of one lane."""
        if x.width:
            return x
        return self.pure(f"insertelement <1 x {x.scalar}> poison, {x}, i32 0", x.scalar, 1)

    def vector(self, x: Reg) -> Reg:
        n = self.lanes
        if x.width or n == 1:
            return x.stepping(0)
        if x.text.startswith(("%", "@")):
            splat = self.shuffle(self._as_lanes(x), [0] * n)
        else:
            splat = Reg(f"splat ({x})", x.scalar, n)
        if not x.step:
            return splat
        return self.binary("add", splat, _integers([k * x.step for k in range(n)], x.scalar))

    def align(self, *args: Reg) -> tuple[Reg, ...]:
        """The arguments as all scalars, or all vectors."""
        if all([x.width for x in args]) or all([x.uniform for x in args]):
            return args
        with self.width(max(x.width for x in args) or self.lanes):
            return tuple(map(self.vector, args))

    def shuffle(self, a: Reg, picks: Sequence[int | None], b: Reg | None = None) -> Reg:
        second, order = b or f"{a.type} poison", _integers(picks, "i32")
        return self.pure(f"shufflevector {a}, {second}, {order}", a.scalar, len(picks))

    def pick(self, held: Sequence[Reg], picks: Sequence[int]) -> Reg:
        """Some of the lanes of vectors and scalars that lie end to end. One alone is a scalar."""
        lanes = [(x, k) for x in held for k in range(x.width or 1)]
        wanted = [lanes[k] for k in picks]
        if len(wanted) == 1:
            ((x, k),) = wanted
            return self.pure(f"extractelement {x}, i32 {k}", x.scalar) if x.width else x
        n, found = len(wanted), None
        for part in dict.fromkeys(x for x, _ in wanted):
            own = [k if x == part else None for x, k in wanted]
            is_placed = own == list(range(part.width))
            placed = part if is_placed else self.shuffle(self._as_lanes(part), own)
            order = [j if k is None else n + j for j, k in enumerate(own)]
            found = self.shuffle(found, order, placed) if found else placed
        assert found
        return found

    def constant(self, values: np.ndarray) -> Reg:
        lanes = [literal(x, values.dtype) for x in values]
        return Reg(f"<{', '.join(map(str, lanes))}>", lanes[0].scalar, len(lanes))

    def binary(self, instruction: str, a: Reg, b: Reg) -> Reg:
        a, b = self.align(a, b)
        return self.pure(f"{instruction} {a}, {b.text}", a.scalar, a.width)

    def span(self, x: Reg) -> tuple[int, int] | None:
        """The least and the greatest lane of an integer, if known and far from wrapping."""
        if x.width or x.scalar not in ("i32", "i64"):
            return None
        if not (found := self.bounds.get(x.text) if x.number is None else (x.number, x.number)):
            return None
        reach = x.step * (self.lanes - 1)
        low, high = found[0] + min(reach, 0), found[1] + max(reach, 0)
        return (low, high) if max(-low, high) < 2**30 else None

    def within(self, x: Reg, low: int, high: int) -> Reg:
        """A copy of a scalar, for code that runs only when it lies between two numbers."""
        if x.number is None:
            x = self.emit(f"add {x}, 0", x.scalar)
            self.bounds[x.text] = low, high
        return x

    def _derive(self, result: Reg, fn: Callable[..., int], *args: Reg) -> Reg:
        """Record the bounds of a result whose extremes lie at those of its arguments."""
        if any(x.text in self.bounds for x in args) and result.scalar in ("i32", "i64"):
            spans = [self.span(x.stepping(0)) for x in args]
            if ends := [fn(*x) for x in itertools.product(*(span or () for span in spans))]:
                self.bounds[result.text] = min(ends), max(ends)
        return result

    def _decided(self, instruction: str, a: Reg, b: Reg) -> bool | None:
        """The result of a comparison of integers, if their bounds make it the same in all lanes."""
        if not ((x := self.span(a)) and (y := self.span(b))):
            return None
        if instruction == "icmp ult" and y[0] >= 0 and x[0] < 0:
            return False if x[1] < 0 else None
        if instruction[5] == "u" and min(x[0], y[0]) < 0:
            return None
        low, high = x[0] - y[1], x[1] - y[0]
        test = getattr(operator, instruction[-2:])
        results = {test(gap, 0) for gap in (low, high, min(max(low, 0), high))}
        return results.pop() if len(results) == 1 else None

    def compare(self, instruction: str, a: Reg, b: Reg) -> Reg:
        if (known := self._decided(instruction, a, b)) is not None:
            return index(known, "i1")
        a, b = self.align(a, b)
        return self.pure(f"{instruction} {a}, {b.text}", "i1", a.width)

    def select(self, predicate: Reg | None, a: Reg, b: Reg) -> Reg:
        if predicate is None or predicate.number is not None:
            return b if predicate and not predicate.number else a
        if predicate.uniform:
            a, b = self.align(a, b)
        else:
            predicate, a, b = self.align(predicate, a, b)
        result = self.pure(f"select {predicate}, {a}, {b}", a.scalar, a.width)
        if predicate.width:
            self.selects.add(result)
        return result

    def opaque(self, x: Reg) -> Reg:
        """A value of 32 or 64 bits as it is, but hidden from LLVM's patterns."""
        bits = self.cast("bitcast", x, "float" if x.scalar in ("float", "i32") else "double")
        return self.cast("bitcast", self.intrinsic("arithmetic.fence", bits), x.scalar)

    def both(self, a: Reg | None, b: Reg | None) -> Reg | None:
        if a and b and a.number is None and b.number is None:
            return self.binary("and", a, b)
        return b if not a or (b and (a.number == 1 or b.number == 0)) else a

    def bits(self, mask: Reg) -> Reg:
        """A mask as an integer with a bit for each lane."""
        scalar = f"i{mask.width}"
        return self.pure(f"bitcast {mask} to {scalar}", scalar) if mask.width else mask

    def every(self, mask: Reg) -> Reg:
        bits = self.bits(mask)
        return self.compare("icmp eq", bits, index(-1, bits.scalar))

    def cast(self, instruction: str, x: Reg, scalar: str) -> Reg:
        (x,) = self.align(x)
        if x.scalar == scalar:
            return x
        return self.pure(f"{instruction} {x} to {x._replace(scalar=scalar).type}", scalar, x.width)

    def resize(self, x: Reg, scalar: str) -> Reg:
        """A signed integer at another width. Its step stays, so the lanes must not overflow."""
        if x.number is not None:
            return index(x.number, scalar).stepping(x.step)
        instruction = "sext" if int(x.scalar[1:]) < int(scalar[1:]) else "trunc"
        result = self.cast(instruction, x.stepping(0), scalar)
        return self._derive(result, int, x).stepping(x.step)

    def add(self, a: Reg, b: Reg) -> Reg:
        """The sum of integers, which keeps lanes that are evenly spaced as a scalar and a step."""
        if a.width or b.width:
            return self.binary("add", a, b)
        if a.number is not None and b.number is not None:
            total = index(a.number + b.number, a.scalar)
        elif 0 in (a.number, b.number):
            total = b if a.number == 0 else a
        else:
            total = self.binary("add", a.stepping(0), b.stepping(0))
            self._derive(total, operator.add, a, b)
        return total.stepping(a.step + b.step)

    def scale(self, a: Reg, factor: int) -> Reg:
        if factor == 1:
            return a
        if a.number is not None or not factor:
            product = index((a.number or 0) * factor, a.scalar)
        else:
            product = self.binary("mul", a.stepping(0), index(factor, a.scalar))
            self._derive(product, operator.mul, a, index(factor))
        return product.stepping(a.step * factor)

    def affine(self, offset: int, strides: Sequence[int], position: Sequence[Reg]) -> Reg:
        total = index(offset)
        for stride, coordinate in zip(strides, position, strict=False):
            total = self.add(total, self.scale(coordinate, stride))
        return total

    def unravel(self, number: Reg, shape: Sequence[int]) -> list[Reg]:
        """The position that has some number in row-major order."""
        return [
            self.binary("urem", self.binary("udiv", number, index(math.prod(shape[a + 1 :]))), n)
            for a, n in enumerate(map(index, shape))
        ]

    def share(self, total: int, part: Reg, parts: int) -> list[Reg]:
        """The range of one of some equal parts."""
        size, rest = divmod(total, parts)
        edges = part, self.add(part, index(1))
        return [
            self.add(self.scale(k, size), self.intrinsic("smin", k, index(rest))) for k in edges
        ]

    def element(self, type_: str, base: Reg, at: Reg) -> Reg:
        return self.emit(f"getelementptr {type_}, {base}, {at}", "ptr", at.width)

    def stack(self, type_: str) -> Reg:
        """The address of a variable. LLVM keeps it in registers where it can."""
        slot = Reg(self.fresh("%s"), "ptr")
        self.entry.append(f"{slot.text} = alloca {type_}, align 64")
        return slot

    def variable(self, initial: Reg) -> "Variable":
        """A vector that spans registers is padded to a power of two, or LLVM takes it apart."""
        itemsize = {"double": 8, "i64": 8, "float": 4, "i32": 4}.get(initial.scalar, 0)
        nbytes, width = initial.width * itemsize, 2 ** (initial.width - 1).bit_length()
        held = initial._replace(width=width) if nbytes > self.target.register_bytes else initial
        variable = Variable(self, self.stack(held.type), initial, held)
        variable.set(initial)
        return variable

    @contextlib.contextmanager
    def width(self, lanes: int) -> Iterator[None]:
        outer, self.lanes = self.lanes, lanes
        yield
        self.lanes = outer

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Forget afterwards what is computed meanwhile."""
        known = len(self.memo)
        yield
        while len(self.memo) > known:
            self.memo.popitem()

    def branch(
        self,
        predicate: Reg | None,
        then: Callable[[], object],
        otherwise: Callable[[], object] = lambda: None,
        likely: bool = False,
    ) -> None:
        if predicate is None:
            then()
            return
        yes, no, done = (self.fresh(stem) for stem in ("then", "else", "join"))
        weights = ', !prof !{!"branch_weights", i32 2000, i32 1}' if likely else ""
        self.do(f"br {predicate}, label %{yes}, label %{no}{weights}")
        for label, body in ((yes, then), (no, otherwise)):
            self.do(f"{label}:")
            with self.scope():
                body()
            self.do(f"br label %{done}")
        self.do(f"{done}:")

    def repeat(self, go: Callable[[Reg], Reg], body: Callable[[Reg], object], start: Reg) -> None:
        """Run `body(i)` for `i = start, start + 1, ...` while `go(i)`."""
        counter = self.variable(start)
        head, inside, done = (self.fresh(stem) for stem in ("head", "body", "exit"))
        self.do(f"br label %{head}")
        self.do(f"{head}:")
        with self.scope():
            i = counter.get()
            self.do(f"br {go(i)}, label %{inside}, label %{done}")
            self.do(f"{inside}:")
            body(i)
            counter.set(self.binary("add nsw", i, index(1, i.scalar)))
        self.do(f"br label %{head}")
        self.do(f"{done}:")

    def between(self, start: Reg, stop: Reg, body: Callable[[Reg], object]) -> None:
        """Its test comes last, and is for equality. LLVM would make it so, but would take a time
        for each loop that grows with the function."""
        counter, (inside, done) = self.variable(start), map(self.fresh, ("body", "exit"))
        self.do(f"br {self.compare('icmp slt', start, stop)}, label %{inside}, label %{done}")
        self.do(f"{inside}:")
        with self.scope():
            body(i := counter.get())
            counter.set(i := self.binary("add nsw", i, index(1, i.scalar)))
            self.do(f"br {self.compare('icmp ne', i, stop)}, label %{inside}, label %{done}")
        self.do(f"{done}:")

    def times(self, count: int, body: Callable[[Reg], object], unroll: int = 1) -> None:
        """A loop of fixed length, which is written out if that is at most `unroll`."""
        if count > unroll:
            self.between(index(0), index(count), body)
        else:
            for i in range(count):
                body(index(i))


class Variable(NamedTuple):
    f: Function
    slot: Reg
    like: Reg
    held: Reg

    def get(self) -> Reg:
        x = self.f.emit(f"load {self.held.type}, {self.slot}", self.held.scalar, self.held.width)
        if x.width == self.like.width:
            return x
        return self.f.shuffle(self.f.opaque(x), range(self.like.width))

    def set(self, x: Reg) -> None:
        x = self.f.align(x, self.like)[0]
        if spare := self.held.width - self.like.width:
            x = self.f.shuffle(x, [*range(x.width), *[None] * spare])
        self.f.do(f"store {x}, {self.slot}")
