"""Rules between the NVIDIA devices of one machine."""

from collections.abc import Iterator, Sequence

from keyvouch_attest.errors import Reason
from keyvouch_attest.nvidia.report import Field
from keyvouch_attest.nvidia.verify import VerifiedNvidia

_GPUS, _SWITCHES = 8, 4


def check_topology(devices: Sequence[VerifiedNvidia]) -> Iterator[Reason]:
    gpus = [device for device in devices if not device.is_switch]
    switches = [device for device in devices if device.is_switch]
    # Drivers that report no mode know only the single-GPU one.
    modes = {gpu.mode or "SPT" for gpu in gpus}
    if len(modes) > 1:
        yield Reason("devices.mixed_modes", "the GPUs' modes differ", ", ".join(sorted(modes)))
    elif modes == {"PPCIE"}:
        yield from _check_protected_pcie(gpus, switches)
    elif switches:
        yield Reason("devices.unexpected_switch", "switches belong only with Protected PCIe GPUs")


def _check_protected_pcie(
    gpus: list[VerifiedNvidia], switches: list[VerifiedNvidia]
) -> Iterator[Reason]:
    """NVLink is unencrypted in this mode, so everything on it must be attested."""
    gpu_ids, switch_ids = ({device.identity for device in group} for group in (gpus, switches))
    if (len(gpu_ids), len(switch_ids)) != (_GPUS, _SWITCHES):
        message = f"Protected PCIe needs {_GPUS} GPUs and {_SWITCHES} switches"
        yield _broken(message, f"{len(gpu_ids)} GPUs and {len(switch_ids)} switches")
        return
    for gpu in gpus:
        if not gpu.firmware.protected_pcie:
            yield _broken(f"GPU {gpu.identity} does not report that Protected PCIe is on")
        if strangers := switch_ids.symmetric_difference(gpu.firmware.peers):
            message = f"GPU {gpu.identity} is not linked to exactly the attested switches"
            yield _broken(message, _differing(strangers))
    for switch in switches:
        if switch.report.fields.get(Field.SWITCH_PDIS, b"").hex() != switch.identity:
            yield _broken(f"switch {switch.identity} reports another identity than is certified")
        if strangers := gpu_ids.symmetric_difference(switch.firmware.peers):
            message = f"switch {switch.identity} is not linked to exactly the attested GPUs"
            yield _broken(message, _differing(strangers))


def _differing(pdis: set[str]) -> str:
    return f"a difference in {', '.join(sorted(pdis)[:_GPUS])}"


def _broken(message: str, found: str = "") -> Reason:
    return Reason("devices.topology", message, found)
