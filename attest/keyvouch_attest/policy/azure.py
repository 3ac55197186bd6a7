"""A policy's `[[cpu]]` entries for Azure. SNP or TDX rules pin the paravisor; PCRs, the guest."""

import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, StrictBool, StrictInt, model_validator

from keyvouch_attest.azure.layout import PCR_COUNT
from keyvouch_attest.documents import Document
from keyvouch_attest.errors import Reason
from keyvouch_attest.pki.refusals import clipped
from keyvouch_attest.policy.fields import Hex32
from keyvouch_attest.policy.rules import among, closest
from keyvouch_attest.policy.snp import SnpReportRules, SnpRules
from keyvouch_attest.policy.tdx import TdxQuoteRules, draft_quote

if TYPE_CHECKING:
    from keyvouch_attest.azure.verify import VerifiedAzure, VerifiedAzureSnp, VerifiedAzureTdx

_BOOT_PCRS = range(16)  # the others can be reset, or are never extended
_IMA_PCR = 10  # changes while the guest runs
_DRAFTED_SETTINGS = ("secure-boot", "tpm-enabled", "console-enabled")
_NO_ID_KEY = "00" * 48


def _images(value: Any) -> Any:
    """One table of PCRs, or a list of those."""
    images = value if isinstance(value, list) else [value]
    if not images or not all(isinstance(image, dict) for image in images):
        raise ValueError('expected a table such as { 4 = "<hex>" }; "any" is not allowed here')
    return images


def _by_index(image: Mapping[str, str]) -> dict[str, str]:
    pins = {}
    for name, value in image.items():
        index = name.strip().lower().removeprefix("pcr").lstrip(" _-")
        if not (index.isdecimal() and len(index) <= 2 and int(index) < PCR_COUNT):
            raise ValueError(f"{name[:100]!r} is not a PCR from 0 to {PCR_COUNT - 1}")
        if str(int(index)) in pins:
            raise ValueError(f"PCR {int(index)} is stated twice")
        pins[str(int(index))] = value
    if not any(int(index) in _BOOT_PCRS for index in pins):
        raise ValueError("pin at least one of PCRs 0 to 15: the others prove nothing about boot")
    return pins


def setting_name(name: str) -> str:
    """Microsoft's documents write underscores where its reports have hyphens."""
    return name.lower().replace("_", "-")


class VtpmRules(Document):
    pcrs: Annotated[
        tuple[Annotated[dict[str, Hex32], AfterValidator(_by_index)], ...], BeforeValidator(_images)
    ]
    vm_configuration: Mapping[str, StrictBool | StrictInt | str] = {}
    require_fresh_report: StrictBool = False
    require_ak_certificate: StrictBool = False

    def vtpm_failures(self, cpu: "VerifiedAzure[Any]") -> Iterator[Reason]:
        yield from closest(_pcr_failures(cpu, image) for image in self.pcrs)
        settings = {setting_name(name): value for name, value in cpu.vm_configuration.items()}
        for name, value in self.vm_configuration.items():
            found, wanted = json.dumps(settings.get(setting_name(name))), json.dumps(value)
            if setting_name(name) == "vmuniqueid":  # reported in either case
                found, wanted = found.lower(), wanted.lower()
            what = f"the VM's setting {clipped(name)}"
            yield from among("azure.vm_configuration", what, clipped(found), [wanted])
        if self.require_fresh_report and not cpu.fresh_report:
            yield Reason("azure.stale_report", "the hardware report was not made for this nonce")
        if self.require_ak_certificate and cpu.ak_uncertified:
            yield cpu.ak_uncertified


class AzureSnpRules(VtpmRules, SnpReportRules):
    @model_validator(mode="after")
    def _require_paravisor(self) -> Self:
        if self.measurements is None and self.id_keys is None:
            raise ValueError("measurements or id_keys must be stated, to pin Azure's paravisor")
        if _NO_ID_KEY in (self.id_keys or ()):
            raise ValueError("id_keys holds zeros, which any guest without an ID key reports")
        if self.vmpl:
            raise ValueError("vmpl must be 0, where Azure's paravisor runs")
        return self

    def failures(self, cpu: "VerifiedAzureSnp") -> Iterator[Reason]:
        yield from self.report_failures(cpu.hardware)
        yield from self.vtpm_failures(cpu)

    @staticmethod
    def draft(cpu: "VerifiedAzureSnp") -> dict[str, Any]:
        entry = SnpRules.draft(cpu.hardware)
        del entry["vmpl"]
        id_key = cpu.hardware.report.id_key_digest
        return entry | ({"id_keys": [id_key.hex()]} if any(id_key) else {}) | _draft_vtpm(cpu)


class AzureTdxRules(VtpmRules, TdxQuoteRules):
    def failures(self, cpu: "VerifiedAzureTdx") -> Iterator[Reason]:
        yield from self.quote_failures(cpu.hardware)
        yield from self.vtpm_failures(cpu)

    @staticmethod
    def draft(cpu: "VerifiedAzureTdx") -> dict[str, Any]:
        return draft_quote(cpu.hardware) | _draft_vtpm(cpu)


def _pcr_failures(cpu: "VerifiedAzure[Any]", image: Mapping[str, str]) -> Iterator[Reason]:
    for index, wanted in image.items():
        if (found := cpu.pcrs.get(int(index))) is None:
            yield Reason("azure.pcr_not_quoted", f"the quote leaves out PCR {index}")
        else:
            yield from among("azure.pcr", f"PCR {index}", found.hex(), [wanted])


def _draft_vtpm(cpu: "VerifiedAzure[Any]") -> dict[str, Any]:
    settings = cpu.vm_configuration
    optional = {
        "vm_configuration": {
            name: settings[name] for name in _DRAFTED_SETTINGS if type(settings.get(name)) is bool
        },
        "require_fresh_report": cpu.fresh_report,
        "require_ak_certificate": cpu.ak_uncertified is None,
    }
    pinned = (index for index in _BOOT_PCRS if index in cpu.pcrs and index != _IMA_PCR)
    pcrs = {str(index): cpu.pcrs[index].hex() for index in pinned}
    return {name: value for name, value in optional.items() if value} | {"pcrs": pcrs}
