"""The `[collateral]` section of broker.toml, and the services that follow from it."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, StrictBool

from keyvouch_attest import files, limits
from keyvouch_attest.documents import Document, read_text
from keyvouch_attest.errors import InputError

_KEY_FILE_BYTES = 16_384
_INTEL_KEY = ("Ocp-Apim-Subscription-Key", "")
_PCCS_ROOT_CRL = "sgx/certification/v4/rootcacrl"


class _Vendor(NamedTuple):
    title: str
    url: str
    requests_per_second: float
    key_header: tuple[str, str] = ("Authorization", "Bearer ")  # its name, and the value's start


# Only AMD's limit is known. The others are set low, and a 429 slows them further.
_VENDORS = {
    "amd": _Vendor("AMD's key distribution service", "https://kdsintf.amd.com/", 0.1),
    "intel": _Vendor(
        "Intel's certification service", "https://api.trustedservices.intel.com/", 1, _INTEL_KEY
    ),
    "intel_root_crl": _Vendor(
        "Intel's root CRL service",
        "https://certificates.trustedservices.intel.com/IntelSGXRootCA.der",
        1,
        _INTEL_KEY,
    ),
    "nvidia_rim": _Vendor("NVIDIA's RIM service", "https://rim.attestation.nvidia.com/", 2),
    "nvidia_ocsp": _Vendor("NVIDIA's OCSP service", "https://ocsp.ndis.nvidia.com/", 20),
}


def _check_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:  # its message would quote the address, which may hold a password
        usable = False
    if not usable or not re.fullmatch(r"[!-~]+", url):
        raise ValueError("expected an address such as https://mirror.example.com/amd")
    if parts.username is not None or parts.query or parts.fragment:
        raise ValueError("an address takes no password or query: see api_key_file")
    return url


class ServiceSettings(Document):
    """Relative paths start at the folder of the configuration."""

    url: Annotated[str, AfterValidator(_check_url)] | None = None
    api_key_file: Path | None = None
    ca: Path | None = None
    requests_per_second: Annotated[float, Field(ge=0.001, le=10_000)] | None = None


class CollateralSettings(Document):
    fetch: StrictBool = True
    timeout_seconds: Annotated[float, Field(ge=0.1, le=600)] = 20
    retry_seconds: Annotated[float, Field(ge=0.001, le=60)] = 2  # every back-off is a multiple
    amd: ServiceSettings = ServiceSettings()
    intel: ServiceSettings = ServiceSettings()
    intel_root_crl: ServiceSettings = ServiceSettings()
    nvidia_rim: ServiceSettings = ServiceSettings()
    nvidia_ocsp: ServiceSettings = ServiceSettings()

    @classmethod
    def load(cls, path: Path) -> "CollateralSettings":
        """From broker.toml, or from a file with that section alone."""
        text = read_text(path, limits.SETTINGS_BYTES, "configuration")
        return _Section.parse(text, f"configuration {path}").collateral


class _Section(Document):
    collateral: CollateralSettings

    @classmethod
    def from_table(cls, table: dict[str, Any], source: str) -> Self:
        return super().from_table({k: v for k, v in table.items() if k == "collateral"}, source)


@dataclass(frozen=True)
class Service:
    name: str
    title: str
    url: str
    requests_per_second: float
    is_vendor: bool  # the vendor's own host, as against a mirror
    tls: ssl.SSLContext | None
    credentials: dict[str, str] = field(repr=False)


def services(settings: CollateralSettings, folder: Path, *, simulators: bool) -> list[Service]:
    """Those to fetch from. Wherever simulators are accepted, a service has no default address."""
    chosen: dict[str, ServiceSettings] = {name: getattr(settings, name) for name in _VENDORS}
    pccs = settings.intel.url
    if pccs and not _is_vendors(pccs) and not settings.intel_root_crl.url:
        url = f"{pccs.rstrip('/')}/{_PCCS_ROOT_CRL}"
        chosen["intel_root_crl"] = settings.intel.model_copy(update={"url": url})
    return [
        _service(name, each, folder)
        for name, each in chosen.items()
        if settings.fetch and (each.url or not simulators)
    ]


def _service(name: str, settings: ServiceSettings, folder: Path) -> Service:
    vendor = _VENDORS[name]
    url, credentials = settings.url or vendor.url, {}
    if settings.api_key_file:
        if urlsplit(url).scheme != "https" and not is_loopback(url):
            raise InputError(f"collateral.{name} has an API key, so its url must be https")
        header, prefix = vendor.key_header
        credentials[header] = prefix + _read_key(folder / settings.api_key_file)
    rate = settings.requests_per_second or vendor.requests_per_second
    tls = _read_ca(folder / settings.ca) if settings.ca else None
    return Service(name, vendor.title, url, rate, _is_vendors(url), tls, credentials)


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


def _is_vendors(url: str) -> bool:
    return any(urlsplit(url).hostname == urlsplit(each.url).hostname for each in _VENDORS.values())


def _read_key(path: Path) -> str:
    key = read_text(path, _KEY_FILE_BYTES, "API key file").strip()
    files.check_private(path, "the API key file")
    if not re.fullmatch(r"[!-~]+", key):
        raise InputError(f"the API key file {path} must hold one word of ASCII")
    return key


def _read_ca(path: Path) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=path)
    except OSError:
        raise InputError(f"cannot read CA certificates in PEM from {path}") from None
