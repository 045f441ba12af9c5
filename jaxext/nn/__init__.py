"""Sequences of Equinox layers, and their state dicts."""

from ._block_seq import BlockSeq
from ._stacked import Stacked
from ._state_dict import from_state_dict, to_state_dict

__all__ = ["BlockSeq", "Stacked", "from_state_dict", "to_state_dict"]
