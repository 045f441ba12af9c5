"""Write a body against `m`, which is either jaxext or the model. Every tile has the same lanes."""

import dataclasses
import random

FLOATS = ["float32", "float32", "bfloat16", "float16", "float64"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
ARGUMENTS = "x, w, s, k, start, row, total, top, plain, scratch"


@dataclasses.dataclass(repr=False)
class Case:
    """`x` and `k` have `size` cells. A program owns a row of `row` and one of `plain`."""

    seed: int
    real: str
    integer: str
    programs: int
    lanes: int
    size: int
    cells: int
    source: str = ""

    def __repr__(self):
        settings = {name: value for name, value in vars(self).items() if name != "source"}
        return f"{settings}\n{self.source}"

    def body(self, m):
        namespace = {"m": m}
        exec(self.source, namespace)
        return namespace["body"]


class _Writer:
    def __init__(self, rng, case):
        self.rng, self.case, self.lines = rng, case, []
        self.pools = {"index": [], "mask": [], "real": [], "integer": []}

    def pick(self, *options):
        return self.rng.choice(options)

    def bind(self, kind, text):
        name = f"{kind[0]}{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        self.pools[kind].append(name)
        return name

    def get(self, kind, depth):
        """An old value, which makes expressions share, or a new one."""
        pool = self.pools[kind]
        if pool and (depth <= 0 or self.rng.random() < 0.35):
            return self.pick(*pool[-4:])
        return self.bind(kind, getattr(self, kind)(depth - 1))

    def index(self, depth):
        n, kind = self.case.size, self.rng.random()
        if depth > 0 and kind < 0.2:
            return f"m.index({self.get('integer', depth)})"
        if depth > 0 and kind < 0.35:
            return (
                f"{self.get('index', depth)} {self.pick('% 3', '% 7', '& 3', '* 65536', '>> 29')}"
            )
        first = self.pick(
            "0", "0", "start[0]", "start[1]", "p", f"p * {self.case.lanes}", "p * 2**30"
        )
        step = self.pick(1, 1, 1, 1, 0, -1, 2, n, 2**30, -(2**30), 2**29, 2**31 - 1, -(2**31))
        return f"lane * m.int32({step}) + {first}"

    def integer(self, depth):
        if depth <= 0:
            return self.load("k", 0)
        a, b = self.get("integer", depth), self.get("integer", depth)
        return self.pick(
            f"{a} + {b}", f"{a} * {b}", f"{a} - {b}", f"{a} ^ {b}", f"{a} >> 1", f"{a} % 5"
        )

    def mask(self, depth):
        kind = self.rng.random() if depth > 0 else 1
        if kind < 0.3:
            return (
                f"{self.get('mask', depth)} {self.pick('&', '|', '& ~')} {self.get('mask', depth)}"
            )
        if kind < 0.36:
            masks = ", ".join(self.get("mask", depth) for _ in range(3))
            return f"m.{self.pick('shared_and', 'shared_and', 'long_and')}({masks})"
        if kind < 0.5:
            return f"{self.get('integer', depth)} {self.pick('>', '!=')} 1"
        return f"{self.get('index', depth)} {self.pick('< 2', '< 6', '>= 1', '!= 0', '% 2 == 0')}"

    def guard(self, index, size, depth):
        """A mask for an access. Most keep it in range, and the rest leave lanes to be dropped."""
        parts = [f"({index} >= 0) & ({index} < {size})"] if self.rng.random() < 0.8 else []
        parts += [self.get("mask", depth)] if depth > 0 and self.rng.random() < 0.4 else []
        return " & ".join(parts) or "None"

    def load(self, ref, depth):
        index = self.get("index", depth)
        size = self.case.cells if ref == "scratch" else self.case.size
        return f"m.load({ref}, {index}, {self.guard(index, size, depth)})"

    def real(self, depth):
        if depth <= 0:
            return self.load("x", 0)
        a = lambda: self.get("real", depth)
        n = self.case.lanes
        forms = [
            lambda: self.load(self.pick("x", "x", "scratch"), depth),
            lambda: f"{a()} {self.pick('+', '-', '*')} {a()}",
            lambda: f"{a()} * {self.pick('w[...]', 's[...]', 'm.load(s, ..., None)')}",
            lambda: f"m.divide(w[...], {self.bind('real', self.load('x', depth))})",
            lambda: f"m.{self.pick('maximum', 'minimum')}({a()}, {a()})",
            lambda: f"m.where({self.get('mask', depth)}, {a()}, {a()})",
            lambda: f"m.through({a()}, {self.pick(*FLOATS)!r}) * w[...]",
            lambda: f"m.real({self.get('integer', depth)} % 3)",
        ]
        moves = [
            lambda: f"m.take({a()}, {self.get('index', depth)} % {n})",
            lambda: f"m.shift({a()}, {self.rng.randint(1, n)})",
            lambda: f"m.interleave({a()}, {a()})",
            lambda: f"m.put({a()}, {self.get('index', depth)} % {n + 1}, {a()})",
            lambda: f"m.window({a()}, {a()}, start[1])",
        ]
        return self.pick(*forms, *(moves if n else []))()

    def write(self, name, ref, size):
        value, index = self.get("real", 3), self.get("index", 1)
        self.lines.append(f"m.{name}({ref}, {index}, {value}, {self.guard(index, size, 2)})")

    def statement(self):
        kind, cells = self.rng.random(), self.case.cells
        if kind < 0.25:
            self.write("store", "row", cells)
        elif kind < 0.5:
            self.write("add", "total", cells)
        elif kind < 0.6:
            self.write("max", "top", cells)
        elif kind < 0.8:
            self.write(self.pick("store", "add", "max"), "scratch", cells)
            self.bind("real", self.load("scratch", 1))
            self.write("add", "total", cells)
        elif kind < 0.9:
            cell = f"m.largest([{', '.join(self.tied() for _ in range(self.rng.randint(2, 4)))}])"
            self.lines.append(f"m.add(total, lane * 0, {cell}, lane == 0)")
        else:
            self.lines.append(
                f"m.add(total, lane * 0, m.long_sum(w, x, {self.pick(700, 2048)}), lane == 0)"
            )

    def tied(self):
        return self.pick(
            "w[...]", f"m.load(x, m.int32({self.rng.randrange(4)}), {self.case.size} > 3)"
        )


def numbered(number):
    rng = random.Random(number)
    sizes = [0, 1, 3, 4, 8, 8, 9, 17, 33]
    case = Case(
        number,
        rng.choice(FLOATS),
        rng.choice(INTEGERS),
        rng.choice([1, 1, 2, 5, 19, 36]),
        *(rng.choice(sizes if rng.random() < 0.3 else sizes[1:]) for _ in range(3)),
    )
    w = _Writer(rng, case)
    a, b = (w.bind("real", w.load("x", 0)) for _ in range(2))
    exact = w.pick(
        f"m.maximum({a}, {b})", f"m.minimum({a}, -{b})", f"{a} * {b}", f"{a} - {b} * s[...]"
    )
    w.lines.append(f"m.store(plain, lane, {exact}, None)")  # With no sum, a zero's sign is certain.
    for _ in range(rng.randint(1, 3)):
        w.statement()
    head = [f"def body({ARGUMENTS}):", f"p, lane = m.program_id(), m.lanes({case.lanes})"]
    case.source = "\n    ".join([*head, *w.lines])
    return case
