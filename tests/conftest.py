import collections
import contextlib
import dataclasses
import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

# Most of the suite's time goes into XLA's code generation for programs that run once.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
)
os.environ.setdefault("JAXEXT_VERIFY_IR", "1")
jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(200_000, 50, 1000)  # Tracing makes many objects, and JAX keeps most.

settings.register_profile(
    "quick",
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture
def change_host():
    """A function that changes fields of the host's `Machine` until the test ends."""
    from jaxext._compiler import machine

    def change(**fields):
        stack.enter_context(machine.substitute(dataclasses.replace(machine.host(), **fields)))

    with contextlib.ExitStack() as stack:
        yield change


@pytest.fixture(autouse=True)
def small_loops_are_compiled(request, monkeypatch):
    """The loops of most tests are too small to gain, and XLA would run them."""
    if not any(map(request.node.get_closest_marker, ("no_region", "by_estimates"))):
        monkeypatch.setattr("jaxext._compiler.costs.rates.LOOP_MARGIN", 0)


def pytest_collection_modifyitems(items):
    """Of the cases of a `sampled` test, two in three are slow."""
    seen = collections.Counter()
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("slow"):
            if seen[item.function] % 3:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and os.environ.get("JAXEXT_TEST_SLOW") != "1":
        pytest.skip("JAXEXT_TEST_SLOW=1 runs it")
