import os

import jax
from hypothesis import HealthCheck, settings

# Most of the suite's time goes into XLA's code generation for programs that run once.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("JAXEXT_VERIFY_IR", "1")
jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile(
    "quick",
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
