"""Kernels: the decorator, the call primitive, and its derivatives and batching."""

from jaxext._compiler.backends import use_backend
from jaxext.kernels.decorator import Kernel, kernel
from jaxext.kernels.pallas import pallas_call
from jaxext.kernels.specs import BlockSpec
from jaxext.kernels.target import Target, target_of
