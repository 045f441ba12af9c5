"""Choose a kernel's grid, its arrays and each program's right to them, then write its body."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxext as jx
from tests.kernels.random_kernels.writer import BOOL, INDEX, Memory, Writer, atomics

INTEGERS = ("int32", "int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64")


class Spec(NamedTuple):
    """Along each dimension, the block's index is `first + sign * ids[axis]`."""

    block: tuple
    maps: tuple

    def indices(self, ids):
        return tuple(first + sign * ids[axis] if sign else first for first, sign, axis in self.maps)


class Array(NamedTuple):
    name: str
    dtype: str
    shape: tuple
    spec: Spec | None = None
    alias: int | None = None
    fill: object = None


@dataclasses.dataclass(repr=False)
class Case:
    """A kernel. Its inputs and all other choices of a check come from `seed`."""

    seed: int
    real: str
    grid: tuple
    sequential: tuple
    inputs: list
    outputs: list
    scratch: list
    source: str
    independent: bool = False

    def __repr__(self):
        arrays = "\n".join(map(repr, self.inputs + self.outputs + self.scratch))
        head = f"F={self.real} grid={self.grid} sequential={self.sequential} seed={self.seed}"
        head += f" independent={self.independent}"
        return f"\n{head}\n{arrays}\n{self.source}"

    def body(self, **namespace):
        exec(self.source, namespace)
        return namespace["body"]

    def kernel(self, backend):
        """The jaxext kernel. It needs `jax_enable_x64`."""
        types = lambda arrays: [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        block = lambda spec: spec and jx.BlockSpec(spec.block, lambda *ids: spec.indices(ids))
        optional = {"independent": True} if self.independent else {}
        if any(x.fill is not None for x in self.outputs):
            optional["out_fill"] = [x.fill for x in self.outputs]
        return jx.kernel(
            self.body(jnp=jnp, jx=jx, lax=jax.lax, new_ref=jax.new_ref, F=np.dtype(self.real)),
            out_shape=types(self.outputs),
            grid=self.grid,
            in_specs=[block(x.spec) for x in self.inputs],
            out_specs=[block(x.spec) for x in self.outputs],
            scratch_shapes=types(self.scratch),
            input_output_aliases={
                x.alias: k for k, x in enumerate(self.outputs) if x.alias is not None
            },
            sequential=self.sequential,
            backend=backend,
            **optional,
        )

    def arrays(self):
        rng = np.random.default_rng(self.seed)

        def draw(x):
            if x.name in ("order", "trips"):
                return rng.permutation(x.shape[0]) - (x.name == "trips")
            if x.dtype == self.real:
                return random_like(rng, np.zeros(x.shape, x.dtype))
            return rng.integers(*((0, 2) if x.dtype == BOOL else (-4, 12)), x.shape)

        return [np.asarray(draw(x)).astype(x.dtype) for x in self.inputs]


def random_like(rng, x):
    real, imaginary = rng.uniform(-1, 1, (2, *x.shape))
    return np.asarray(real + 1j * imaginary if x.dtype.kind == "c" else real, x.dtype)


def _blocked(w, name, dtype, grid, axes):
    """An array with a block for each point of these axes of the grid, and maybe a ragged edge."""
    dims = [(axis, w.pick(*w.sizes, None)) for axis in axes]
    dims += [(None, w.pick(*w.sizes)) for _ in range(w.rng.randint(not axes, 2 - len(axes)))]
    w.rng.shuffle(dims)
    shape, maps = [], []
    for axis, size in dims:
        count = 1 if axis is None else grid[axis]
        shape.append(count * (size or 1) - w.pick(0, w.rng.randrange(size or 1)))
        maps.append((0, 0, 0) if axis is None else w.pick((0, 1, axis), (count - 1, -1, axis)))
    spec = Spec(tuple(size for _, size in dims), tuple(maps))
    return Array(name, dtype, tuple(shape), spec), tuple(n for n in spec.block if n)


def _whole(w, name, dtype):
    sizes = [w.pick(*w.sizes, w.rng.randint(1, 40), 3 * max(w.sizes)) for _ in range(w.pick(1, 2))]
    return Array(name, dtype, tuple(sizes))


def _output(w, name, grid, parallel):
    """An output, and the program's right to it. `p` numbers the independent programs."""
    dtype, programs = w.dtype(), math.prod(grid[axis] for axis in parallel)
    kind = w.pick("block", "block", "shared", "shared", "row", "lanes")
    if kind == "block":
        array, shape = _blocked(w, name, dtype, grid, parallel)
        return array, Memory(name, dtype, shape, "own")
    if kind == "shared":
        array = _whole(w, name, dtype)
        return array, Memory(name, dtype, array.shape, w.pick(*atomics(dtype)))
    if kind == "row":
        shape = w.shape()
        view = f"{name}.at[{w.pick('p', 'order[p]', '-1 - p')}]"
        return Array(name, dtype, (programs, *shape)), Memory(view, dtype, shape, "own")
    n = w.pick(*w.sizes)
    size, lanes = programs * n - w.rng.randrange(n), w.lanes((n,), 0)
    at = w.pick(f"p * {n} + {lanes}", f"p + {programs} * {lanes}", f"order[p] * {n} + {lanes}")
    index = f"jx.ds(p * {n}, {n})" if at.startswith("p *") and w.chance(0.5) else at
    return Array(name, dtype, (size,)), Memory(
        name, dtype, (n,), "own", (index, f"({at} < {size})")
    )


def _common(w, name, programs):
    """An output that all programs read and write, so that their order decides the result."""
    dtype, sizes = w.dtype(), [w.pick(2, 5, programs, programs + 1, 3 * programs)]
    sizes += [w.pick(*w.sizes)] * w.chance(0.4)
    return Array(name, dtype, tuple(sizes)), Memory(name, dtype, tuple(sizes), "ordered")


def _fill(w, dtype):
    if dtype == BOOL:
        return True
    return w.pick(-0.75, 2) if dtype == w.real else w.pick(3, 100, np.iinfo(dtype).min)


def generate(rng, dependent=False):
    """A `Case`, from a `random.Random`. If `dependent`, programs read what earlier ones wrote."""
    long = rng.choice([2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, rng.randint(1, 70)])
    sizes = long, rng.choice([1, 2, 3, 4, 5, 8, 9, rng.randint(1, 20)])
    real = rng.choice(["float64"] * 6 + ["float32"] * 3 + ["complex128"])
    w = Writer(rng, sizes, real, rng.choice(INTEGERS), wild=rng.random() > 0.75)
    grid = tuple(w.pick(2, 3, 1, 4, 5) for _ in range(w.pick(1, 1, 1, 2, 2, 0)))
    if dependent:  # A long grid is worth a check of its indices at run time.
        grid = w.pick(*[grid or (6,)] * 3, (17,), (w.rng.randint(64, 70),))
    sequential = tuple(axis for axis in range(len(grid)) if w.chance(0.2))
    parallel = [axis for axis in range(len(grid)) if axis not in sequential]

    w.emit("p = jnp.int32(0)")
    for axis, n in enumerate(grid):
        w.counters.append(w.bind(f"jx.program_id({axis})", INDEX, ()))
        if axis in parallel:
            w.emit(f"p = p * {n} + {w.counters[-1]}")

    programs = math.prod(grid[axis] for axis in parallel)
    inputs = [Array("order", INDEX, (programs,)), Array("trips", INDEX, (7,))]
    for k, dtype in enumerate([real, real, INDEX, w.pick(w.integer, BOOL)]):
        array = _whole(w, f"x{k}", dtype)
        shape = array.shape
        if w.chance(0.4):
            axes = [axis for axis in range(len(grid)) if w.chance(0.7)]
            array, shape = _blocked(w, array.name, dtype, grid, axes)
        inputs.append(array)
        w.memories.append(Memory(array.name, dtype, shape, "read"))

    outputs, written = [Array("total", real, (3,))], []
    for k in range(w.pick(1, 1, 2)):
        if dependent and (k == 0 or w.chance(0.3)):
            array, memory = _common(w, f"y{k}", programs)
        else:
            array, memory = _output(w, f"y{k}", grid, parallel)
        if w.chance(0.35):
            inputs.append(array._replace(name=f"start{k}"))
            array = array._replace(alias=len(inputs) - 1)
        elif dependent and w.chance(0.4):
            array = array._replace(fill=_fill(w, array.dtype))
        outputs.append(array)
        written.append(memory)
    scratch = [Array("s", w.dtype(), w.shape())] if w.chance(0.6 if sequential else 0.2) else []
    # If only the last statement touches such an output, it may become an atomic or be checked.
    is_open = not dependent or w.chance(0.5)
    w.memories += [memory for memory in written if is_open or memory.right != "ordered"]
    w.memories += [] if is_open else [Memory("total", real, (3,), "add")]
    w.memories += [Memory(x.name, x.dtype, x.shape, "own") for x in scratch]

    w.statements(w.pick(1, 1, 2), depth=w.pick(1, 1, 2))
    for memory in written:
        w.write(memory)
    for x in scratch:
        w.use("s[...]", x.dtype, x.shape)
    head = f"def body({', '.join(x.name for x in inputs + outputs + scratch)}):"
    source = "\n".join([head, *w.lines])
    seed, arrays = rng.randrange(2**16), (inputs, outputs, scratch)
    return Case(seed, real, grid, sequential, *arrays, source, not dependent and seed % 3 > 0)
