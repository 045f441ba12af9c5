"""Divide the functions of a kernel among LLVM modules, which are linked when it is loaded.

A large kernel leaves in parts as it is written, so that LLVM works on one while the next is made.
The division depends on the text alone.
"""

import re
from collections.abc import Callable, Iterable

from jaxext._compiler.backends.cpu.codegen import team
from jaxext._compiler.backends.cpu.codegen.asm import Function, Module

#: LLVM takes about a fifth of a second for a part of so many lines.
_PART_LINES = 2000
#: This name tells `native/llvm.py` that a module belongs to a large kernel, however short it is.
_PART = 'source_filename = "part"'
_SYMBOL = re.compile(r"@([\w.]+)")


class Linkage:
    """The `texts` of a kernel's modules so far. Each part also goes to `on_part` at once."""

    def __init__(self, on_part: Callable[[str], object]) -> None:
        self.texts: list[str] = []
        self._on_part = on_part
        self._pending: dict[str, str] = {}
        self._lines = 0
        self._declared: dict[str, str] = {}

    def add(self, f: Function) -> None:
        """Take a function that is complete, with all that it calls."""
        module = f.module
        self._take(module, [f.name])
        if self._lines >= _PART_LINES:
            own = [module.functions[x] for x in self._pending]
            # A function that must be inlined has a copy in each module that calls it.
            shared = [g for g in own if "alwaysinline" not in g.header]
            bodies = (self._define(g, g in shared) for g in own)
            self.texts.append(self._module(module, [_PART, *bodies, team.DECLARATION]))
            self._declared |= {g.name: f"declare {g.signature()}" for g in shared}
            self._pending, self._lines = {}, 0
            self._on_part(self.texts[-1])

    def close(self, module: Module, rest: Iterable[str]) -> list[str]:
        """Add the last module, with the functions that are left and some other definitions."""
        self._take(module, module.functions)
        bodies = (self._define(f, False) for x, f in module.functions.items() if x in self._pending)
        return [*self.texts, self._module(module, [*[_PART] * bool(self.texts), *bodies, *rest])]

    def _take(self, module: Module, names: Iterable[str]) -> None:
        for name in names:
            if name in module.functions and not (name in self._pending or name in self._declared):
                body = self._pending[name] = module.functions[name].body()
                self._lines += body.count("\n")
                self._take(module, _SYMBOL.findall(body))

    def _define(self, f: Function, is_shared: bool) -> str:
        return f"define {'' if is_shared else 'internal '}{f.signature()} {self._pending[f.name]}"

    def _module(self, module: Module, definitions: Iterable[str]) -> str:
        text, width = "\n".join(definitions), 8 * module.target.register_bytes
        used = dict.fromkeys(_SYMBOL.findall(text))
        lines = [
            f'target triple = "{module.target.triple}"',
            text,
            *module.tables(used),
            *(self._declared[x] for x in used if x in self._declared),
            *module.declarations,
            f'attributes #0 = {{ nounwind "min-legal-vector-width"="{width}"',
            f'  "prefer-vector-width"="{width}"',
            # XLA's threads take subnormals for zeros. LLVM must not fold tests as if they did not.
            '  "denormal-fp-math"="preserve-sign,preserve-sign" }',
        ]
        return "\n".join(lines) + "\n"
