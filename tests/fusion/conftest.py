import dataclasses

import pytest

from jaxext._compiler.costs import choices
from jaxext._compiler.machine import GENERIC
from jaxext.fusion import _decorator, _lowering

TWO_CORES = dataclasses.replace(GENERIC, cores=2)


@pytest.fixture(autouse=True)
def the_same_regions_everywhere(request, monkeypatch):
    """Regions are planned for one machine. A test of values gets its loops cut, and not whole."""
    monkeypatch.setattr(_lowering, "machine_for", lambda backend: TWO_CORES)
    if not any(map(request.node.get_closest_marker, ("no_region", "by_estimates"))):
        monkeypatch.setattr(choices, "_DOUBT", 1e9)  # The first cut is always good enough.


@pytest.fixture(autouse=True)
def a_kernel_is_made(request, monkeypatch):
    """XLA runs whatever `fuse` cannot compile, so a test of values alone would pass without it."""
    made, compile_region = [], _lowering.compile_region

    def watched(*args):
        made.append(compile_region(*args))
        return made[-1]

    monkeypatch.setattr(_lowering, "compile_region", watched)
    _decorator._compiled.cache_clear()  # What an earlier test has compiled would not be seen.
    yield
    if not request.node.get_closest_marker("no_region"):
        assert any(isinstance(x, _lowering.Compiled) for x in made), "`fuse` made no kernel."
