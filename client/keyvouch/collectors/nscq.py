"""NVSwitches, through NVIDIA's NSCQ library. It answers a query by calling back."""

import ctypes
from collections.abc import Callable
from contextlib import closing
from ctypes import c_char_p, c_int8, c_uint8, c_uint32, c_void_p
from typing import Any, TypeVar

from keyvouch.collectors.system import System
from keyvouch_attest.errors import Denied, KeyvouchError, Reason
from keyvouch_attest.evidence import Part

T = TypeVar("T")

_MOUNT_DEVICES = 1
_ENABLED_AND_LOCKED = 3
_LABEL_BYTES = 64
_ERRORS = {
    -1: "not implemented",
    -2: "invalid UUID",
    -3: "the switch cannot be mounted",
    -4: "overflow",
    -5: "unexpected value",
    -6: "the library does not match the driver",
    -7: "driver error",
    -8: "timeout",
}


class _NewSession(ctypes.Structure):
    _fields_ = (("code", c_int8), ("session", c_void_p))


class _Report(ctypes.Structure):
    _fields_ = (("size", c_uint32), ("data", c_uint8 * 0x2000))


class _Chain(ctypes.Structure):
    _fields_ = (("data", c_uint8 * 0x1400), ("size", c_uint32))


_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "session_create": (_NewSession, c_uint32),
    "session_destroy": (None, c_void_p),
    "session_set_input": (c_int8, c_void_p, c_uint32, c_void_p, c_uint32),
    "session_path_observe": (c_int8, c_void_p, c_char_p, c_void_p, c_void_p, c_uint32),
    "uuid_to_label": (c_int8, c_char_p, c_void_p, c_uint32),
}


def reports(system: System, nonce: bytes) -> tuple[Part, ...]:
    remedy = "Protected PCIe needs the libnvidia-nscq package of the driver's version"
    with closing(_Session(system.library("libnvidia-nscq.so.2", remedy))) as session:
        return tuple(session.report(switch, nonce) for switch in session.switches())


class _Session:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        created = self._call("session_create", _MOUNT_DEVICES)
        _check(created.code, "open a session, which needs root")
        self._session = created.session

    def close(self) -> None:
        self._call("session_destroy", self._session)

    def switches(self) -> list[str]:
        uuids = self._observe("/drv/nvswitch/{device}/uuid", ctypes.POINTER(c_uint8 * 16), _uuid)
        return sorted(map(self._label, uuids))

    def report(self, switch: str, nonce: bytes) -> Part:
        mode = self._setting(switch, "pcie_mode", c_int8, int)
        if mode != _ENABLED_AND_LOCKED:
            message = f"switch {switch} is not locked in Protected PCIe mode"
            raise Denied([Reason("guest.switch_mode", message, f"mode {mode}")])
        chain = self._setting(switch, "certificate", _Chain, _filled)
        buffer = ctypes.create_string_buffer(nonce, len(nonce))  # must outlive the next query
        _check(self._call("session_set_input", self._session, 0, buffer, len(nonce)), "set a nonce")
        report = self._setting(switch, "attestation_report", _Report, _filled)
        return Part("nvidia", report, {"chain.pem": chain})

    def _label(self, uuid: bytes) -> str:
        label = ctypes.create_string_buffer(_LABEL_BYTES)
        _check(self._call("uuid_to_label", uuid, label, 0), "name a switch")
        return label.value.decode()

    def _setting(self, switch: str, name: str, kind: type, copy: Callable[[Any], T]) -> T:
        values = self._observe(f"/{switch}/config/{name}", kind, copy)
        if len(values) != 1:
            raise KeyvouchError(f"NSCQ gave {len(values)} answers for the {name} of {switch}")
        return values[0]

    def _observe(self, path: str, kind: type, copy: Callable[[Any], T]) -> list[T]:
        codes: list[int] = []
        values: list[T] = []

        # A value lives only during the call, and an exception here would be lost.
        def receive(_device: int, code: int, value: Any, _context: int) -> None:
            codes.append(code)
            if code >= 0:
                values.append(copy(value))

        callback = ctypes.CFUNCTYPE(None, c_void_p, c_int8, kind, c_void_p)(receive)
        result = self._call("session_path_observe", self._session, path.encode(), callback, None, 0)
        _check(min([result, *codes]), f"read {path}")
        return values

    def _call(self, name: str, *arguments: object) -> Any:
        try:
            function = ctypes.CFUNCTYPE(*_PROTOTYPES[name])((f"nscq_{name}", self._library))
        except AttributeError:
            raise KeyvouchError(f"this NSCQ library is too old: it has no nscq_{name}") from None
        return function(*arguments)


def _check(code: int, action: str) -> None:
    """Positive codes are only warnings."""
    if code < 0:
        raise KeyvouchError(f"NSCQ could not {action}: {_ERRORS.get(code, f'error {code}')}")


def _uuid(pointer: Any) -> bytes:
    return bytes(pointer.contents)


def _filled(buffer: _Report | _Chain) -> bytes:
    return bytes(buffer.data)[: buffer.size]
