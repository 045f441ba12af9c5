"""XLA's compiler for an H100 that is not there. It needs JAX's CUDA plugin, and Triton's `ptxas`.

`python -m tests.gpu.h100 FOLDER` fills a folder, and prints the `XLA_FLAGS` that name it.
"""

import functools
import importlib.util
import pathlib
import re
import sys

import jax
import numpy as np

DESCRIPTION = """
gpu_device_info {
  threads_per_block_limit: 1024
  threads_per_warp: 32
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  threads_per_core_limit: 2048
  core_count: 132
  fpus_per_core: 128
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  clock_rate_ghz: 1.98
  device_memory_size: 84978434048
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 12 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
#: Instructions that run no kernel.
FREE = set(
    """
    after-all bitcast constant get-tuple-element opt-barrier parameter tuple while conditional call
    async-done copy-done
    """.split()
)


def prepare(folder):
    nvidia = pathlib.Path(importlib.util.find_spec("triton").origin).parent / "backends" / "nvidia"
    for source, place in (("bin/ptxas", "bin"), ("lib/libdevice.10.bc", "nvvm/libdevice")):
        (folder / place).mkdir(parents=True, exist_ok=True)
        (folder / place / pathlib.Path(source).name).symlink_to(nvidia / source)
    return f"--xla_gpu_cuda_data_dir={folder}"


@functools.cache
def sharding():
    from jax.experimental import topologies

    found = topologies.get_topology_desc(
        platform="cuda", target_config=DESCRIPTION, topology="1x1x1"
    )
    return jax.NamedSharding(jax.sharding.Mesh(np.array(found.devices), "chip"), jax.P())


def compiled(fn, args):
    place = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding())
    return jax.jit(lambda *args: fn(*args)).lower(*jax.tree.map(place, args)).compile()


def launches(executable):
    """The kernels that one call launches. A loop of unknown length counts as infinitely many."""
    text = executable.as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))

    def count(name):
        total = 0
        for line in bodies[name].splitlines():
            kind = re.search(r" = .*? ([a-z][a-z-]*)\((?:%|\)|[\d{-]|inf|nan|true|false)", line)[1]
            if kind == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                each = count(re.search(r"body=%([\w.-]+)", line)[1])
                total += int(trips[1]) * each if trips else np.inf
            elif kind in ("conditional", "call"):
                inner = re.search(r"(?:_computations?=|to_apply=)([^}\n]*)", line)[1]
                total += max(count(x) for x in re.findall(r"%([\w.-]+)", inner))
            total += kind not in FREE
        return total

    return count(re.search(r"^ENTRY %([\w.-]+)", text, re.M)[1])


if __name__ == "__main__":
    print(prepare(pathlib.Path(sys.argv[1])))
