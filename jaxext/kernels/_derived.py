"""What is worked out from a kernel, kept for as long as the kernel lives."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

from jaxext._compiler.ir.nodes import KernelIR

_derived: "weakref.WeakKeyDictionary[KernelIR, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def derive(transform: Callable[..., object], kernel: KernelIR, *args: object) -> Any:
    """`transform(kernel, *args)`, computed once."""
    known = _derived.setdefault(kernel, {})
    if (transform, args) not in known:
        # A copy does not pin its key. If two threads race, both go on with the first's result.
        known.setdefault((transform, args), transform(dataclasses.replace(kernel), *args))
    return known[transform, args]
