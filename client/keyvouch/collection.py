"""Finding this machine's source of evidence, and collecting from it."""

from keyvouch import settings
from keyvouch.settings import StrPath
from keyvouch_attest import sim
from keyvouch_attest.errors import Denied, Reason
from keyvouch_attest.evidence import Evidence, Machine
from keyvouch_attest.framing import digest
from keyvouch_attest.intent import device_nonce, report_data


def find_machine(simulator: Machine | StrPath | None) -> Machine:
    """A simulator only if the caller names one: simulation is never a fallback."""
    if isinstance(simulator, Machine):
        return simulator
    path = settings.simulator_path(simulator)
    if path is not None:
        return sim.SimulatedMachine.load(path)

    from keyvouch.collectors import guest, system

    return guest.find_guest(system.THIS_SYSTEM)


def simulator_roots(simulator: StrPath | None) -> frozenset[str]:
    """The roots to trust besides the vendors': none, unless the caller names a simulator."""
    path = settings.simulator_path(simulator)
    return sim.SimulatedMachine.load(path).roots if path else frozenset()


def collect(machine: Machine, intent: bytes) -> Evidence:
    """Every device's report under the intent, then the CPU's over both."""
    check_gpu_state(machine)
    devices = machine.report_devices(device_nonce(intent))
    return Evidence(machine.report_cpu(report_data(intent, devices)), devices)


def recording_intent(nonce: bytes) -> bytes:
    """Stands for the intent when evidence is only recorded.

    Someone else may have chosen the nonce. Taken as it is, it could be their own intent, and the
    recording would then get them this machine's keys.
    """
    return digest("recorded evidence", nonce)


def check_gpu_state(machine: Machine) -> None:
    # No report signs these two facts, so only measured guest code can refuse on them.
    state = machine.gpu_state()
    reasons = []
    if state and not state.confidential:
        reasons.append(Reason("guest.gpu_cc_off", "the driver says confidential computing is off"))
    if state and state.devtools:
        reasons.append(
            Reason("guest.gpu_devtools", "the driver says the GPUs are in DevTools mode")
        )
    if reasons:
        raise Denied(reasons)
