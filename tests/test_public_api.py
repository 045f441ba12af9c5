"""public_api.txt lists the public names and signatures.

After a deliberate change, write it again with `python -m tests.test_public_api`, and read its diff.
"""

import enum
import importlib
import inspect
import re
from pathlib import Path

import jax.numpy as jnp

import jaxext as jx

LISTING = Path(__file__).with_name("public_api.txt")
REFERENCE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = ["", ".ops", ".axes", ".axes.random", ".nn", ".extend", ".testing"]
#: Users are handed the other classes, and never make them.
MADE_BY_USERS = """
    Axis BlockSeq BlockSpec NamedArray Primitive ScanCheckpointPolicy Stacked ds dslice
""".split()
# Python, dataclasses and Equinox add special methods of their own, which vary with their versions.
OPERATORS = """
    call getitem len iter bool float int array neg pos abs invert lt le gt ge add sub mul truediv
    floordiv mod pow matmul and or xor lshift rshift
"""
SPECIAL = {f"__{side}{name}__" for name in OPERATORS.split() for side in ("", "r")}


def is_ours(x):
    return getattr(x, "__module__", "").partition(".")[0] == "jaxext"


class Shown(str):
    __repr__ = str.__str__


def shown(default):
    """A default value, with no address in it."""
    if default is inspect.Parameter.empty:
        return default
    if type(default) is object:
        return Shown("<unset>")
    return Shown(getattr(default, "__name__", repr(default)))


def signature(function):
    """Without the annotations, whose text depends on the versions of Python and JAX."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=shown(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def members(cls):
    """The public attributes that our own classes define, with a signature for each method."""
    if issubclass(cls, enum.Enum):
        return {member.name: "" for member in cls}
    names = set()
    for base in filter(is_ours, cls.__mro__):
        names.update(vars(base), inspect.get_annotations(base))
    found = {}
    for name in sorted(names):
        if not name.startswith("_") or name in SPECIAL:
            member = getattr(cls, name, None)
            is_method = inspect.isroutine(member) and callable(member)
            found[name] = signature(member) if is_method else ""
    return found


def returned_classes():
    """The classes that users are handed, but need not import."""
    return {
        "autotune(...)": type(jx.autotune(jnp.roll, shift=[0])),
        "NamedArray.at": type(jx.named(jnp.ones(2), "x").at),
    }


def public_api():
    """Each public name, by module, and its signature if it has one."""
    api, described = {}, set()
    for suffix in MODULES:
        module = importlib.import_module(f"jaxext{suffix}")
        entries = api[module.__name__] = {}
        for name in sorted(module.__all__):
            x = getattr(module, name)
            if inspect.ismodule(x):
                assert x.__name__.removeprefix("jaxext") in MODULES, f"Add {name} to MODULES."
            entries[name] = ""
            if inspect.isclass(x):
                if name in MADE_BY_USERS:
                    entries[name] = signature(x if issubclass(x, tuple) else x.__init__)
            elif callable(x):
                entries[name] = signature(x)
            if inspect.isclass(x) and is_ours(x) and x not in described:
                described.add(x)
                entries |= {f"{name}.{key}": text for key, text in members(x).items()}
    for name, cls in returned_classes().items():
        api["jaxext"] |= {f"{name}.{key}": text for key, text in members(cls).items()}
    return api


def listing():
    return "".join(
        f"{module}.{name}{text}\n"
        for module, entries in public_api().items()
        for name, text in entries.items()
    )


def test_the_api_is_as_listed():
    assert listing().splitlines() == LISTING.read_text("utf-8").splitlines(), __doc__


def test_the_reference_names_everything():
    shown = set(re.findall(r"^::: (\S+)$", REFERENCE.read_text("utf-8"), re.MULTILINE))
    assert shown == {f"jaxext.{name}" for name in (*jx.__all__, "axes.random")}


def test_each_public_name_has_a_docstring():
    modules = [importlib.import_module(f"jaxext{suffix}") for suffix in MODULES]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    assert not [x for x in public if is_ours(x) and not x.__doc__]


if __name__ == "__main__":
    LISTING.write_text(listing(), "utf-8")
