"""Simulated hardware: the vendors' own byte formats under roots of its own. It protects nothing."""

from typing import TYPE_CHECKING

from keyvouch_attest.sim.faults import Fault

if TYPE_CHECKING:
    from keyvouch_attest.sim.machine import SimulatedMachine

__all__ = ["Fault", "SimulatedMachine"]


def __getattr__(name: str) -> "type[SimulatedMachine]":
    # Commands list the faults in their help, which should not wait for X.509 to be imported.
    if name != "SimulatedMachine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from keyvouch_attest.sim.machine import SimulatedMachine

    return SimulatedMachine
