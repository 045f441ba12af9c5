import jax
import pytest


@pytest.fixture(scope="session")
def interpreter():
    """Lets `triton` kernels run. Without a GPU, that is in Triton's interpreter."""
    pytest.importorskip("jax_triton")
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
