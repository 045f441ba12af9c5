import pytest

from jaxext.fusion import _decorator, _lowering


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
