"""NVIDIA GPUs (Hopper, Blackwell) and NVSwitches."""

from keyvouch_attest.nvidia.topology import check_topology
from keyvouch_attest.nvidia.verify import VerifiedNvidia

__all__ = ["VerifiedNvidia", "check_topology"]
