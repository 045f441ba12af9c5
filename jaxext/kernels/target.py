"""Where a kernel is going to run, for those who choose its blocks."""

import dataclasses

import jax
from jaxtyping import ArrayLike

from jaxext._compiler import backends
from jaxext._compiler.backends.choice import BackendName
from jaxext._compiler.machine import host

_MULTIPROCESSORS = 132  # An H100's, for a device that does not tell.


@dataclasses.dataclass(frozen=True)
class Target:
    """What `target_of` found.

    Attributes:
        backend: The back end of a kernel that names none. It is `"xla"` where `"cpu"` cannot run.
        platform: `"cpu"`, `"gpu"` or `"tpu"`.
        processors: The threads of a CPU, or the multiprocessors of a GPU.
    """

    backend: BackendName
    platform: str
    processors: int


def target_of(*arrays: ArrayLike) -> Target:
    """Where a kernel on these arrays will run, as far as is known while it is traced.

    It is the device of their mesh or of the current one, and else the default device. Choose
    block sizes by it, and never results: the trace may still be compiled for another platform.

    ```python
    block = 64 if jx.target_of(jnp.ones(8)).backend == "triton" else 1024
    ```
    """
    meshes = [*(jax.typeof(x).sharding.mesh for x in arrays), jax.sharding.get_abstract_mesh()]
    device = next(filter(None, (mesh.abstract_device for mesh in meshes)), None)
    default = jax.config.values["jax_default_device"] or jax.default_backend()
    platform = device.platform if device else getattr(default, "platform", default)
    platform = "gpu" if platform in ("cuda", "rocm") else platform
    backend = backends.resolve(None) or backends.automatic(platform == "cpu")
    if platform != "cpu" or backend == "triton":
        return Target(backend, platform, (device and device.num_cores) or _MULTIPROCESSORS)
    return Target(backend, platform, host().cores)
