"""Let a small program take the routes that the compiler has for large ones."""

import contextlib
from unittest import mock

from jaxext._compiler.backends.cpu.codegen import linkage, module, program
from jaxext._compiler.backends.cpu.passes import outline, spill
from jaxext.fusion import _functions


@contextlib.contextmanager
def small_functions(segment=(3, 12), most_operands=40):
    with (
        mock.patch.object(outline, "_GRAINS", [segment]),
        mock.patch.multiple(_functions, _LEAST_FUNCTION=0, _LEAST_PIECE=0),
        mock.patch.object(program, "_MOST_OPERANDS", most_operands),
        mock.patch.object(spill, "_MOST_YIELDED", 1),
        mock.patch.multiple(module, _MOST_LINES=0, _MOST_INLINED=0),
        mock.patch.object(linkage, "_PART_LINES", 300),
    ):
        yield
