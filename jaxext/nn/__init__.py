"""Sequences of Equinox layers, and their state dicts."""

from jaxext.nn._block_seq import BlockSeq
from jaxext.nn._stacked import Stacked
from jaxext.nn._state_dict import from_state_dict, to_state_dict

__all__ = ["BlockSeq", "Stacked", "from_state_dict", "to_state_dict"]
