"""What devices of one model and firmware have in common: their CAs' status, and their RIMs."""

from collections.abc import Mapping
from typing import NamedTuple

from keyvouch_attest.nvidia.device import Device
from keyvouch_attest.nvidia.firmware import Firmware
from keyvouch_attest.nvidia.matching import RIM_FILES, Findings, Shelf
from keyvouch_attest.nvidia.ocsp import Statuses, Verdict
from keyvouch_attest.nvidia.report import Field, Report
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.pki.memory import Memory


class Common(NamedTuple):
    authorities: list[Verdict]  # on the device's chain, from the provisioner up
    rims: Findings
    record: bytes  # of the report that was judged
    compared: dict[int, bytes | None]  # its measurements that any RIM speaks of

    def covers(self, report: Report) -> bool:
        if report.record == self.record:
            return True
        return [*map(report.measurements().get, self.compared)] == [*self.compared.values()]


_common: Memory[Common] = Memory(64)


def weigh_common(
    files: Mapping[str, bytes],
    responses: list[bytes],
    report: Report,
    device: Device,
    firmware: Firmware,
    inquiry: Inquiry,
) -> Common:
    rim_ids = firmware.vbios_rim_id, firmware.driver_rim_id
    versions = firmware.vbios_version, firmware.driver_version
    topic = (device.authorities, rim_ids, versions, firmware.products)
    rims = [*map(files.get, RIM_FILES.values())]
    question = (report.fields.get(Field.NVDEC0_STATUS), responses, rims)
    if known := _common.recall(topic, question, lambda each: each.covers(report), inquiry):
        return known

    def judge(apart: Inquiry) -> Common:
        shelf = Shelf(files, firmware, device.root in apart.simulator_roots, apart)
        statuses = Statuses(
            responses,
            {subject.issuer.id: subject.issuer for subject in device.subjects} | shelf.issuers,
            apart,
            # A response for the chain of a RIM that is absent can be neither verified nor used.
            skip_strangers=not shelf.all_brought,
        )
        verdicts, measured = [*map(statuses.weigh, device.subjects[1:])], report.measurements()
        compared = {block: measured.get(block) for block in shelf.blocks}
        return Common(verdicts, shelf.judge(report, statuses), report.record, compared)

    return _common.work_out(topic, question, judge, inquiry)
