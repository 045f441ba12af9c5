"""Build `c_peers.c` with the system's compiler, and call it on NumPy arrays."""

import ctypes
import functools
import pathlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable

import numpy as np

if not shutil.which("cc"):
    raise ImportError("there is no C compiler named `cc`")


@functools.cache
def _library() -> ctypes.CDLL:
    source = pathlib.Path(__file__).with_suffix(".c")
    flags = "-O3 -march=native -mprefer-vector-width=512 -fopenmp -fPIC -shared -fno-math-errno"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["cc", *flags.split(), source, "-o", f"{folder}/peers.so"], check=True)
        return ctypes.CDLL(f"{folder}/peers.so")


#: The sizes that each function takes first, from its result and its arguments.
_SIZES: dict[str, Callable[..., tuple[int, ...]]] = {
    "histogram": lambda out, x: (len(x), len(out)),
    "message_passing": lambda out, x, w, *_: (len(w), *x.shape),
    "splat": lambda out, points, _: (len(points), len(out)),
    "csr_matvec": lambda out, *_: (len(out),),
    "selective_scan": lambda out, x, delta, a, *_: (*x.shape, a.shape[1]),
}


def peers(
    name: str, arrays: list[np.ndarray], floats: int, like: np.ndarray, both: bool
) -> dict[str, Callable[[], list[np.ndarray]]]:
    if name not in _SIZES:
        return {}
    sizes = [ctypes.c_long(n) for n in _SIZES[name](like, *arrays)]

    def call(symbol: str, *given: np.ndarray) -> None:
        getattr(_library(), symbol)(*sizes, *(ctypes.c_void_p(x.ctypes.data) for x in given))

    def run() -> list[np.ndarray]:
        results = [np.empty_like(x) for x in (like, *arrays[: floats * both])]
        call(name, *arrays, results[0])
        if both:
            call(f"{name}_backward", *arrays, like, *results[1:])
        return results

    return {"C": run}
