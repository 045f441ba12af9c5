"""Write the statements of a random body, as source that runs on JAX and on NumPy alike."""

import contextlib
from typing import NamedTuple

INDEX, BOOL = "int32", "bool"


class Name(NamedTuple):
    text: str
    dtype: str
    shape: tuple


class Memory(NamedTuple):
    """A ref that the body may use.

    `right` is "read", "own", "ordered" if all programs load and store anywhere, or the one atomic
    that they all apply. With `fixed`, a program owns only the lanes of that index and mask, which
    have the shape `shape`.
    """

    text: str
    dtype: str
    shape: tuple
    right: str
    fixed: tuple | None = None


def atomics(dtype):
    """The commutative atomics of a dtype."""
    if dtype == BOOL:
        return ["or", "and", "xor"]
    if dtype.startswith("complex"):
        return ["add"]
    return ["add", "add", "max", "min"] + ["and", "or", "xor"] * ("int" in dtype)


class Writer:
    """`wild` allows live lanes out of range. `counters` are the program ids and loop indices."""

    def __init__(self, rng, sizes, real, integer, wild):
        self.rng, self.sizes, self.wild = rng, sizes, wild
        self.real, self.integer = real, integer
        self.lines, self.indent, self.count = [], 1, 0
        self.names, self.memories, self.counters = [], [], []

    def pick(self, *options):
        return self.rng.choice(options)

    def chance(self, p):
        return self.rng.random() > 1 - p

    def shape(self):
        return tuple(self.pick(*self.sizes) for _ in range(self.pick(0, 1, 1, 1, 2, 2)))

    def dtype(self):
        return self.pick(*[self.real] * 6, self.integer, INDEX, BOOL)

    def typed(self, dtype):
        return "F" if dtype == self.real else repr(dtype)

    def emit(self, line):
        self.lines.append("    " * self.indent + line)

    def fresh(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def bind(self, text, dtype, shape):
        name = self.fresh("v")
        self.emit(f"{name} = {text}")
        self.names.append(Name(name, dtype, shape))
        return name

    @contextlib.contextmanager
    def function(self, *params):
        name, outer = self.fresh("f"), (self.names[:], self.memories[:], self.counters[:])
        self.emit(f"def {name}({', '.join(params)}):")
        self.indent += 1
        yield name
        self.indent -= 1
        self.names, self.memories, self.counters = outer

    # Values

    def lanes(self, shape, axis):
        line = f"jnp.arange({shape[axis]}, dtype='int32')"
        return line + ("" if len(shape) == 1 else ("[:, None]", "[None, :]")[axis])

    def affine(self, shape):
        terms = [f"{self.pick(1, 1, 2, -1, *self.sizes)} * {x}" for x in self.counters]
        terms = [term for term in terms if self.chance(0.5)]
        for axis in range(len(shape)):
            terms.append(f"{self.pick(1, 1, 1, 1, 2, 3, -1, 0)} * {self.lanes(shape, axis)}")
        return "(" + " + ".join([*terms, f"jnp.int32({self.pick(0, 0, 0, 1, -1, -3, 5)})"]) + ")"

    def leaf(self, dtype, shape):
        known = [x for x in self.names if (x.dtype, x.shape) == (dtype, shape)]
        if known and self.chance(0.6):
            return self.pick(*known[-3:]).text
        if dtype == INDEX and self.chance(0.6):
            return self.affine(shape)
        if dtype == BOOL and self.chance(0.7):
            compare = self.pick("<", "<", ">=", "!=", "% 3 <", "% 2 ==")
            limit = 1 if "%" in compare else self.rng.randint(0, max(shape, default=3))
            return f"({self.leaf(INDEX, shape)} {compare} {limit})"
        sources = [
            m
            for m in self.memories
            if m.dtype == dtype and m.right in ("read", "own", "ordered") and self.fits(m, shape)
        ]
        if sources:
            return self.load(self.pick(*sources), shape)
        return f"({self.affine(shape)} % 3).astype({self.typed(dtype)})"

    def value(self, dtype, shape, depth=2):
        """An expression of exactly this type."""
        if depth <= 0 or self.chance(0.2):
            return self.leaf(dtype, shape)
        if self.chance(0.3) and (moved := self.moved(dtype, shape, depth - 1)):
            return moved
        first = lambda dtype=dtype: self.value(dtype, shape, depth - 1)
        second = lambda: self.value(dtype, shape[self.pick(0, 0, 1, 2) :], depth - 1)
        if self.chance(0.15):
            return f"jnp.where({first(BOOL)}, {first()}, {second()})"
        if self.chance(0.1):
            source = self.pick(INDEX, BOOL, self.integer)
            small = " % 5" if dtype == self.real and source != BOOL else ""
            return f"({first(source)}{small}).astype({self.typed(dtype)})"
        if dtype == BOOL and self.chance(0.5):
            if self.real == "float64" and self.chance(0.5):
                return f"({first(self.real)} > 0.1372)"
            return f"({first(self.integer)} {self.pick('<', '>=', '==')} 2)"
        form = self.pick(*self.forms(dtype))
        return form.format(a=first(), b=second() if "{b}" in form else "")

    def forms(self, dtype):
        if dtype == BOOL:
            return ["({a} & {b})", "({a} | {b})", "({a} ^ {b})", "(~{a})"]
        forms = ["({a} + {b})", "({a} - {b})", "({a} * {b})", "({a} * {b})"]
        if dtype.startswith("complex"):
            return [*forms, "jnp.conj({a})", "({a} * 0.5j)", "({a} / (2 + jnp.abs({b}) ** 2))"]
        forms += ["jnp.maximum({a}, {b})", "jnp.minimum({a}, {b})"]
        if dtype != self.real:
            bits = ["({a} & {b})", "({a} ^ {b})", "({a} >> 1)", "({a} << 2)", "({a} & 7)"]
            return [*forms, *bits, "({a} // 3)", "({a} % 5)", "({a} * 37)", "({a} + 100)", "(-{a})"]
        smooth = ["jnp.sin({a})", "jnp.tanh({a})", "jnp.exp(-({a} ** 2))", "jnp.log1p({a} ** 2)"]
        return [*forms, *smooth, "({a} / (2 + {b} ** 2))", "jnp.sqrt(1 + {a} ** 2)", "({a} * 0.7)"]

    def moved(self, dtype, shape, depth):
        """A value that comes from another shape or order, if the choice suits this type."""
        of = lambda shape: self.value(dtype, shape, depth)
        kind = self.pick("reduce", "reduce", "dot", "broadcast", "order", "order")
        n, typed = self.pick(*self.sizes), self.typed(dtype)
        if kind == "reduce" and len(shape) < 2:
            axis = self.rng.randint(0, len(shape))
            source = (*shape[:axis], n, *shape[axis:])
            if dtype == INDEX and self.chance(0.3):
                return f"jnp.argmax({of(source)}, {axis}).astype('int32')"
            if dtype == BOOL:
                return f"jnp.{self.pick('any', 'all')}({of(source)}, {axis})"
            if "complex" not in dtype and self.chance(0.4):
                return f"jnp.{self.pick('max', 'min')}({of(source)}, {axis})"
            mean = f" / {n}" if dtype == self.real else ""
            return f"(jnp.sum({of(source)}, {axis}, dtype={typed}){mean})"
        if not shape:
            return None
        if kind == "dot" and dtype == self.real:
            return f"({of((shape[0], n))} @ {of((n, *shape[1:]))} / {n})"
        if kind == "broadcast":
            column = len(shape) == 2 and self.chance(0.5)
            source = f"{of(shape[:1])}[:, None]" if column else of(shape[1:])
            return f"jnp.broadcast_to({source}, {shape})"
        axis = self.rng.randrange(len(shape))
        kind = self.pick("T", "T", "reshape", "flip", "roll", "cumsum", "take")
        if kind in ("T", "reshape"):
            return of(shape[::-1]) + (".T" if kind == "T" else f".reshape({shape})")
        if kind == "cumsum" and dtype != BOOL:
            return f"jnp.cumsum({of(shape)}, {axis}, dtype={typed})"
        if kind == "take":
            return f"jnp.take({of((n,))}, {self.value(INDEX, shape, depth)} % {n})"
        return f"jnp.roll({of(shape)}, 2, {axis})" if kind == "roll" else f"{of(shape)}[::-1]"

    # Memory

    def fits(self, memory, shape):
        return memory.shape == shape if memory.fixed or not memory.shape else True

    def point(self, size, shape, guards):
        """An integer index of this shape."""
        index = self.affine(shape) if self.chance(0.5) else self.value(INDEX, shape, 1)
        if not shape and self.chance(0.3):
            return str(self.rng.randrange(-size, size))
        if self.chance(0.5):
            return self.pick("{} % {n}", "{} % {n} - {n}", "jnp.clip({}, 0, {n} - 1)").format(
                index, n=size
            )
        name = self.bind(index, INDEX, shape)
        guards.append(f"({name} >= {self.pick(0, -size)}) & ({name} < {size})")
        return name

    def window(self, size, shape, axis, guards):
        length, stride = shape[axis], self.pick(1, 1, 1, 2)
        if size == length and self.chance(0.7):
            return self.pick("slice(None)", "slice(None)", "slice(None, None, -1)")
        if (room := size - stride * (length - 1)) > 0 and self.chance(0.6):
            if self.chance(0.5):
                return f"jx.ds({self.leaf(INDEX, ())} % {room}, {length}, {stride})"
            start = self.rng.randrange(room)
            return f"slice({start}, {start + stride * (length - 1) + 1}, {stride})"
        start = self.bind(self.leaf(INDEX, ()) + self.pick("", "", " % 7 - 2"), INDEX, ())
        at = f"{start} + {stride} * {self.lanes(shape, axis)}"
        guards.append(f"({start} < {size}) & ({at} >= 0) & ({at} < {size})")
        return f"jx.ds({start}, {length}, {stride})"

    def access(self, memory, shape):
        """An index with lanes of this shape, its mask, and whether a live lane may stray."""
        sizes, guards = memory.shape, []
        if memory.fixed:
            index, guards = memory.fixed[0], [memory.fixed[1]]
        elif sizes == shape and (not shape or self.chance(0.5)):
            index = "..."
        elif len(sizes) >= len(shape) and self.chance(0.55):
            axes = dict(
                zip(sorted(self.rng.sample(range(len(sizes)), len(shape))), range(2), strict=False)
            )
            items = [
                self.window(n, shape, axes[d], guards) if d in axes else self.point(n, (), guards)
                for d, n in enumerate(sizes)
            ]
            index = f"({', '.join(items)},)"
        elif len(sizes) == len(shape) == 2 and self.chance(0.6):
            rows = self.point(sizes[0], shape[:1], guards)
            guards[:] = [f"({guard})[:, None]" for guard in guards]
            index = f"({rows}, {self.window(sizes[1], shape, 1, guards)})"
        else:
            shapes = [shape, shape[self.pick(0, 1, 2) :]][: len(sizes)][:: self.pick(1, -1)]
            points = (self.point(n, s, guards) for n, s in zip(sizes, shapes, strict=False))
            index = f"({', '.join(points)},)"
        strays = bool(guards) and self.wild and self.chance(0.6)
        guards = [] if strays else guards
        if self.chance(0.25):
            guards.append(self.value(BOOL, shape[self.pick(0, 0, 1, 2) :], 1))
        return index, " & ".join(guards), strays

    def plain(self, index):
        """Whether to use JAX's own brackets, which take no negative step."""
        return "None, -1" not in index and self.chance(0.5)

    def tamed(self, text, dtype, shape, strays):
        """Name a value from memory, and replace the NaNs of its stray lanes."""
        name = self.bind(text, dtype, shape)
        if strays and dtype == self.real:
            self.emit(f"{name} = jnp.where({name} != {name}, 0.25, {name})")
        return name

    def load(self, memory, shape):
        index, mask, strays = self.access(memory, shape)
        text = (
            f"{memory.text}[{index}]" if self.plain(index) else f"jx.load({memory.text}, {index})"
        )
        if mask:
            other = f", other={self.leaf(memory.dtype, ())}" if self.chance(0.2) else ""
            text = f"jx.load({memory.text}, {index}, mask={mask}{other})"
        return self.tamed(text, memory.dtype, shape, strays)

    def update(self, memory):
        """Change cells that other programs read and write too, mostly from their old values."""
        dtype, (size, *row) = memory.dtype, memory.shape
        if self.chance(0.5):
            cells = ["order[p]", "order[p]", "trips[p % 7]", "p", "p // 2", "p - 1", "3 * p + 1"]
            index, mask, shape = f"({self.pick(*cells)}) % {size}", "", tuple(row)
        else:
            shape = self.shape()
            index, mask, _ = self.access(memory, shape)
        masked = mask and f", mask={mask}"
        value, old = self.value(dtype, shape, 1), f"jx.load({memory.text}, {index}{masked})"
        if self.chance(0.25):  # As in a running sum, or a wavefront.
            neighbour = f"(p + {self.pick(-1, -1, 1, -2)}) % {size}"
            old = f"{memory.text}[{neighbour}]" if shape == tuple(row) else self.load(memory, shape)
        if dtype == BOOL:
            forms = ["{a} | {b}", "{a} ^ {b}", "~{a} & {b}"]
        else:
            forms = [*["{a} + {b}"] * 3, "{a} - {b}", "{b} - {a}", "{a} * {b}"]
            forms += ["jnp.maximum({a}, {b})"] * ("complex" not in dtype)
        new = self.pick(*forms, "{b}").format(a=old, b=value)
        if self.wild:  # A lane that strays reads NaN.
            new = self.tamed(new, dtype, shape, True) if self.chance(0.8) else value
        kind = self.pick(*["store"] * 8, "swap", "atomic_or" if dtype == BOOL else "atomic_add")
        text = f"jx.{kind}({memory.text}, {index}, {new}{masked})"
        if kind == "swap":
            self.use(self.tamed(text, dtype, shape, self.wild), dtype, shape)
        else:
            self.emit(text)

    def write(self, memory):
        if memory.right == "ordered":
            return self.update(memory)
        shape, dtype = memory.shape, memory.dtype
        if self.chance(0.6) and self.fits(memory, other := self.shape()):
            shape = other
        value = self.value(dtype, shape[self.pick(0, 0, 0, 1) :])
        op = f"atomic_{memory.right}"
        if memory.right == "own":
            op = self.pick("store", "store", "store", "swap", "atomic_xchg", "cas", *["rmw"] * 3)
            if self.chance(0.3):
                value = f"{self.load(memory, shape)} {'^' if dtype == BOOL else '*'} {value}"
        if op == "cas" and not memory.fixed:
            at = "".join(f"{self.leaf(INDEX, ())} % {n}, " for n in memory.shape)
            cell = f"{memory.text}.at[{at}]" if at else memory.text
            expected = self.pick(f"{cell}[...]", f"jnp.zeros((), {self.typed(dtype)})")
            if dtype == self.real:  # Whether a computed float is zero hangs on its rounding.
                expected = self.pick(f"{cell}[...]", "jnp.full((), 0.1372, F)")
            self.bind(f"jx.atomic_cas({cell}, {expected}, {self.value(dtype, (), 1)})", dtype, ())
            return
        op = f"atomic_{self.pick(*atomics(dtype))}" if op in ("rmw", "cas") else op
        index, mask, strays = self.access(memory, shape)
        text = f"jx.{op}({memory.text}, {index}, {value}{mask and f', mask={mask}'})"
        if op == "store" and not mask and self.plain(index):
            self.emit(f"{memory.text}[{index}] = jnp.broadcast_to({value}, {shape})")
        elif op != "store" and memory.right == "own" and self.chance(0.7):
            self.use(self.tamed(text, dtype, shape, strays), dtype, shape)
        else:
            self.emit(text)

    def use(self, name, dtype, shape):
        """Let a value reach the output `total`, with another weight for each lane."""
        weight = f"({self.affine(shape)} % 5 + 1).astype(F)"
        value = name if dtype == self.real else f"({name}.astype('int32') % 7).astype(F)"
        self.emit(f"jx.atomic_add(total, {self.rng.randrange(3)}, jnp.mean({value} * {weight}))")

    # Statements

    def statements(self, count, depth):
        for _ in range(count):
            simple = [self.assign, self.store, self.store, self.store, self.local]
            nested = [self.when, self.branch, self.loop, self.loop, self.loop, self.scan]
            self.pick(*simple, *nested * (depth > 0))(depth - 1)

    def assign(self, depth):
        dtype, shape = self.dtype(), self.shape()
        self.bind(self.value(dtype, shape), dtype, shape)

    def store(self, depth):
        self.write(self.pick(*(m for m in self.memories if m.right != "read")))

    def local(self, depth):
        name, dtype, shape = self.fresh("r"), self.dtype(), self.shape()
        self.emit(f"{name} = new_ref({self.value(dtype, shape, 1)})")
        self.memories.append(memory := Memory(name, dtype, shape, "own"))
        self.write(memory)
        self.statements(self.pick(0, 1), depth + 1)
        self.use(f"{name}[...]", dtype, shape)

    def when(self, depth):
        self.emit(f"@jx.when({self.value(BOOL, (), 1)})")
        with self.function():
            self.statements(self.pick(0, 1), depth)
            self.store(depth)

    def branch(self, depth):
        dtype, shape, branches = self.dtype(), self.shape(), []
        for _ in range(self.pick(2, 2, 3)):
            with self.function() as name:
                self.statements(self.pick(0, 0, 1), depth)
                self.emit(f"return {self.value(dtype, shape, 1)}")
            branches.append(name)
        if len(branches) == 2:
            text = f"lax.cond({self.value(BOOL, (), 1)}, {', '.join(branches)})"
        else:
            text = f"lax.switch({self.leaf(INDEX, ())}, [{', '.join(branches)}])"
        self.use(self.bind(text, dtype, shape), dtype, shape)

    def step(self, carries, depth):
        """The body of a loop, and its next carries."""
        self.names += carries
        self.statements(self.pick(0, 1, 1, 2), depth)
        results = []
        for text, dtype, shape in carries:
            forms = ["{a} ^ {b}", "{b}"] if dtype == BOOL else ["{a} + {b}", "{a} * {b}", "{b}"]
            forms += ["jnp.sin({a}) + {b}"] * (dtype.startswith("float"))
            results.append(self.pick(*forms).format(a=text, b=self.value(dtype, shape, 1)))
        return results

    def loop(self, depth):
        carries = [
            Name(self.fresh("c"), self.dtype(), self.shape()) for _ in range(self.pick(0, 1, 1, 2))
        ]
        starts = [self.value(dtype, shape, 1) for _, dtype, shape in carries]
        pack = lambda items: "(" + "".join(f"{x}, " for x in items) + ")"
        names, i, result = [x.text for x in carries], self.fresh("i"), self.fresh("t")
        kind = self.pick("fixed", "bounded", "unbounded", "while")
        if kind == "fixed":
            low, high = (
                f"jnp.int32({n})" for n in self.pick((0, 3), (0, 2), (1, 5), (0, 1), (2, 2))
            )
        elif kind == "bounded":
            low, high = "jnp.int32(0)", f"{self.leaf(INDEX, ())} % 4"
        else:  # The compiler sees no bound on what is loaded.
            low, high = (f"trips[{self.affine(())} % 7]" for _ in range(2))
            low = self.pick("jnp.int32(0)", f"{low} - 2")
        with self.function(*(["state"] if kind == "while" else [i, "state"])) as body:
            self.emit(f"{pack([i] * (kind == 'while') + names)} = state")
            self.counters.append(i)
            after = [f"{i} + 1 + ({i} & 1)"] * (kind == "while")
            self.emit(f"return {pack(after + self.step(carries, depth))}")
        if kind == "while":
            go = f"lambda s: s[0] <= {high}"
            self.emit(f"{result} = lax.while_loop({go}, {body}, {pack([low, *starts])})[1:]")
        else:
            self.emit(f"{result} = lax.fori_loop({low}, {high}, {body}, {pack(starts)})")
        for k, (_, dtype, shape) in enumerate(carries):
            self.use(self.bind(f"{result}[{k}]", dtype, shape), dtype, shape)

    def scan(self, depth):
        length, real = min(self.sizes), self.real
        if length > 9:
            return self.loop(depth)
        carry, item = (Name(self.fresh("c"), real, self.shape()[:1]) for _ in range(2))
        start, xs = self.value(real, carry.shape, 1), self.value(real, (length, *item.shape), 1)
        with self.function(carry.text, item.text) as body:
            self.names.append(item)
            (after,) = self.step([carry], min(depth, 0))
            self.emit(f"return {after}, {item.text} * {self.value(real, item.shape, 1)}")
        result = self.fresh("t")
        self.emit(f"{result} = lax.scan({body}, {start}, {xs}, reverse={self.chance(0.3)})")
        for k, shape in enumerate([carry.shape, (length, *item.shape)]):
            self.use(self.bind(f"{result}[{k}]", real, shape), real, shape)
