"""The keys behind a simulated machine's GPU reports, for the mock GPUs that stand behind them."""

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from keyvouch_attest.sim import pki
from keyvouch_attest.sim.machine import SimulatedMachine


class DeviceKey:
    def __init__(self, key: ec.EllipticCurvePrivateKey) -> None:
        self._key = key
        self.public = pki.spki(key)  # as in the device's leaf certificate

    def sign(self, message: bytes) -> bytes:
        return self._key.sign(message, ec.ECDSA(hashes.SHA384()))


def device_keys(machine: SimulatedMachine) -> list[DeviceKey]:
    """One for each GPU, in the order of their reports."""
    return [DeviceKey(gpu._key) for gpu in machine._gpus]
