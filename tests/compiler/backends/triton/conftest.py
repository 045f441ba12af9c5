import importlib.util

import jax
import pytest

from jaxext._compiler.backends.triton.versions import import_jax_triton


@pytest.fixture(scope="session")
def interpreter():
    """Lets `triton` kernels run. Without a GPU, that is in Triton's interpreter."""
    if not importlib.util.find_spec("jax_triton"):
        pytest.skip("needs the extra `triton`")
    import_jax_triton("the tests")
    from tests.compiler.backends.triton import interpreter

    interpreter.install()
    return interpreter.state


@pytest.fixture
def gpu(interpreter):
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(scope="session")
def compiler(interpreter, tmp_path_factory):
    import triton

    from tests.compiler.backends.triton import compiler

    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path_factory.mktemp("triton"))
        yield compiler
