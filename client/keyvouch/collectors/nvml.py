"""NVIDIA GPUs, through NVML."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pynvml

from keyvouch.collectors import nscq
from keyvouch.collectors.system import System, needs_root
from keyvouch_attest.errors import Denied, InputError, KeyvouchError, Reason
from keyvouch_attest.evidence import GpuState, Part


class Gpus:
    """All of a VM's GPUs. NVML is open only during a call, so that a job may fork afterwards."""

    def __init__(self, system: System, count: int) -> None:
        remedy = "this machine has NVIDIA GPUs, so install their driver"
        system.library("libnvidia-ml.so.1", remedy)
        self._system, self._count = system, count

    def state(self) -> GpuState:
        with self._session("read the GPUs' mode"):
            settings = _settings()
        # Under Protected PCIe the driver calls the feature off.
        confidential = settings.ccFeature == pynvml.NVML_CC_SYSTEM_FEATURE_ENABLED
        state = GpuState(
            confidential=confidential or _is_protected_pcie(settings),
            devtools=settings.devToolsMode != pynvml.NVML_CC_SYSTEM_DEVTOOLS_MODE_OFF,
        )
        production = settings.environment == pynvml.NVML_CC_SYSTEM_ENVIRONMENT_PROD
        # Either of the other two faults changes the environment too, and is the better reason.
        if state.confidential and not state.devtools and not production:
            message = "the driver says the GPUs are not in a production environment"
            raise Denied([Reason("guest.gpu_environment", message, str(settings.environment))])
        return state

    def reports(self, nonce: bytes) -> tuple[Part, ...]:
        """Every GPU's, then every switch's."""
        with self._session("get the GPUs' reports"):
            gpus = tuple(_report(index, nonce) for index in range(self._count))
            has_switches = _is_protected_pcie(_settings())
        return gpus + nscq.reports(self._system, nonce) if has_switches else gpus

    def admit_work(self) -> None:
        ready = pynvml.NVML_CC_ACCEPTING_CLIENT_REQUESTS_TRUE
        with self._session("set the GPUs' ready state"):
            if pynvml.nvmlSystemGetConfComputeGpusReadyState() != ready:
                pynvml.nvmlSystemSetConfComputeGpusReadyState(ready)

    @contextmanager
    def _session(self, action: str) -> Iterator[None]:
        try:
            pynvml.nvmlInit()
            try:
                self._check_count()
                yield
            finally:
                pynvml.nvmlShutdown()
        except pynvml.NVMLError_NoPermission:
            raise needs_root(action) from None
        except pynvml.NVMLError_DriverNotLoaded:
            raise InputError(
                "this machine has NVIDIA GPUs, but their driver is not loaded"
            ) from None
        except pynvml.NVMLError as error:
            raise KeyvouchError(f"cannot {action}: {error} (NVML error {error.value})") from None

    def _check_count(self) -> None:
        # The ready state is one switch for all GPUs, so none may be left out of the evidence.
        visible = pynvml.nvmlDeviceGetCount()
        if visible != self._count:
            raise InputError(
                f"the driver shows {visible} GPUs, but the PCI bus has {self._count}: "
                "a job must be able to attest every GPU of its VM"
            )


def _settings() -> Any:
    settings = pynvml.c_nvmlSystemConfComputeSettings_v1_t()
    try:
        try:
            pynvml.nvmlSystemGetConfComputeSettings(ctypes.byref(settings))
        except pynvml.NVMLError_FunctionNotFound:  # a driver from before the multi-GPU modes
            state = pynvml.nvmlSystemGetConfComputeState()
            for name, _ in state._fields_:
                setattr(settings, name, getattr(state, name))
    except pynvml.NVMLError_NotSupported:
        return pynvml.c_nvmlSystemConfComputeSettings_v1_t()  # everything off
    return settings


def _is_protected_pcie(settings: Any) -> bool:
    return bool(settings.multiGpuMode == pynvml.NVML_CC_SYSTEM_MULTIGPU_PROTECTED_PCIE)


def _report(index: int, nonce: bytes) -> Part:
    gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
    chains = pynvml.nvmlDeviceGetConfComputeGpuCertificate(gpu)
    answer = pynvml.nvmlDeviceGetConfComputeGpuAttestationReport(gpu, nonce)
    chain = bytes(chains.attestationCertChain)[: chains.attestationCertChainSize]
    report = bytes(answer.attestationReport)[: answer.attestationReportSize]
    return Part("nvidia", report, {"chain.pem": chain})
