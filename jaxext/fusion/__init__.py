"""`fuse` compiles the parts of plain JAX code that gain from it, and `explain` says which."""

from jaxext.fusion._decorator import Fused, fuse
from jaxext.fusion._switch import Switch, fuse_all
