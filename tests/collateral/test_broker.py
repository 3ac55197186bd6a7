"""A real broker process, bare guests and the vendors' services."""

import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
import tomli_w

import keyvouch
from keyvouch import policies
from keyvouch_attest import bundles
from keyvouch_attest.evidence_dir import write_evidence
from tests.broker.by_hand import refused
from tests.collateral.mocks import Bare
from tests.collateral.sites import Site, command, eventually, guest_of, trusting
from tests.recorded import flipped


def sql(site, statement):
    with closing(sqlite3.connect(site.database)) as database, database:
        return database.execute(statement).fetchall()


def test_bare_guests_get_their_keys_and_each_item_is_asked_for_once(site, vendors, machine):
    guests = {tee: guest_of(machine, tee) for tee in ("snp", "tdx")}
    for guest in guests.values():
        vendors.publish(guest, trusting(machine))
    with site.using(vendors.settings(retry_seconds=2)):
        first = site.told_to_wait(Bare(machine))
        assert first.rules == {"snp.certificate_missing", "collateral.fetching"}
        with ThreadPoolExecutor(8) as pool:
            jobs = pool.map(lambda tee: site.wait_for_key(Bare(guests[tee]), tee), [*guests] * 4)
            assert len({job.log_index for job in jobs}) == 8
        assert {each.state for each in site.statuses()} == {"current"}
    asked = [each.item for each in vendors.heard]
    assert len(asked) == len(set(asked))
    assert len(vendors.asked("ocsp")) == 8  # two devices, two CAs, two RIM signers and their two

    vendors.down = True
    with site:  # after a restart, an outage stops nothing that is stored, and passes nothing else
        for tee, guest in guests.items():
            assert site.attest([f"dev/{tee}"], Bare(guest)).keys
        stranger = Bare(machine.sibling(), "vcek.der")
        eventually(lambda: "collateral.unavailable" in site.told_to_wait(stranger).rules)
        assert any("HTTP 503" in each.error for each in site.statuses())
        assert site.verify_log(site.directory.parent / "export")


def test_a_restart_resumes_the_refresh_which_logs_a_revocation(site, vendors, machine):
    vendors.publish(machine, trusting(machine))
    with site.using(vendors.settings()):
        site.wait_for_key(Bare(machine))
        assert site.revocations() == []
    # As if the answers had been issued long ago, and so were past their half-life.
    sql(site, "UPDATE collateral SET issued_ms = 0 WHERE slot LIKE 'nvidia-ocsp%'")
    vendors.publish(machine.spoiled("revoked-gpu"), trusting(machine))
    with site:
        (slot,) = eventually(site.revocations)
        assert slot.startswith("nvidia-ocsp/")
        with refused("nvidia.revoked"):
            site.attest(["dev/snp"], machine)  # though it brings the earlier, good answer
        earlier = machine.at(datetime.now(UTC) - timedelta(hours=12))
        with refused("nvidia.revoked"):
            site.attest(["dev/snp"], earlier.spoiled("revoked-gpu"))
        assert site.revocations() == [slot]


def test_no_reference_a_mismatch_and_an_outage_read_differently(site, vendors, machine):
    vendors.publish(machine, trusting(machine))
    newer, guest = machine.changed(driver_version="999.1.1"), Bare(machine)
    with site.using(vendors.settings(retry_seconds=0.05)):
        site.wait_for_key(guest)
        vendors.down = True
        eventually(lambda: "collateral.unavailable" in site.told_to_wait(Bare(newer)).rules)
        vendors.down = False
        eventually(lambda: "collateral.unpublished" in site.told_to_wait(Bare(newer)).rules)
        error = site.told_to_wait(Bare(newer))
        assert error.rules == {"nvidia.rim_missing", "collateral.unpublished"}
        assert "no reference published: the RIM NV_GPU_DRIVER_GH100_999.1.1" in str(error)
        with refused("nvidia.rim_mismatch"):
            site.wait_for_key(Bare(machine.spoiled("gpu-measurement")))


def test_made_up_reports_leave_nothing_on_disk(site, vendors, machine):
    class Forger(Bare):
        def report_cpu(self, report_data):
            part = super().report_cpu(report_data)
            return type(part)(part.kind, flipped(part.report, 0x2A0), {})

    def stored_vceks():
        return sql(site, "SELECT slot FROM collateral WHERE slot LIKE 'snp-vcek%'")

    def is_denied():
        with pytest.raises((keyvouch.RetryLater, keyvouch.Denied)) as caught:
            site.attest(["dev/snp"], Forger(machine))
        return caught.value.rules == {"snp.report_signature"}

    vendors.publish(machine, trusting(machine))
    with site.using(vendors.settings(retry_seconds=2)):
        with refused("snp.measurement"):
            site.attest(["dev/snp"], Bare(machine.spoiled("wrong-measurement")))
        with refused("snp.key_missing"):
            site.attest(["dev/snp"], Bare(machine.spoiled("masked-chip-id")))
        assert vendors.asked("vcek") == []
        unknown = Bare(machine.spoiled("other-chip"))
        eventually(lambda: "collateral.unpublished" in site.told_to_wait(unknown).rules)
        eventually(is_denied)
        site.told_to_wait(unknown)
    assert (len(vendors.asked("vcek")), stored_vceks()) == (2, [])
    with site:
        site.wait_for_key(Bare(machine))
    assert len(stored_vceks()) == 1


def test_only_the_operator_raises_intels_number(site, vendors, machine):
    old, new = (guest_of(machine, "tdx").changed(evaluation_number=number) for number in (20, 21))
    vendors.publish(new, trusting(machine))
    vendors.publish(old, trusting(machine))  # the last is Intel's standard
    with site.using(vendors.settings()):
        site.wait_for_key(new, "tdx")
        assert site.wait_for_key(Bare(old), "tdx").keys
        vendors.down = True
        assert site.collateral("intel-evaluation", "21", "--yes").returncode == 0
        with site.member() as operator, refused("tdx.evaluation_lowered"):
            operator.raise_intel_evaluation(20)
        assert site.attest(["dev/tdx"], old).keys  # by the number 21 that the first job brought
    sql(site, "DELETE FROM collateral WHERE slot LIKE '%/21'")
    with site:
        assert "evaluation number 21" in str(site.told_to_wait(old, "tdx"))
        vendors.down = False
        assert site.wait_for_key(old, "tdx").keys
    assert vendors.asked("tcb")[-1].item[2] == "21"


def test_the_air_gapped_round_trip(site, vendors, machine, tmp_path):
    guests = {tee: guest_of(machine, tee) for tee in ("snp", "tdx")}
    for guest in guests.values():
        vendors.publish(guest, trusting(machine))
    config, wanted, fresh = (tmp_path / name for name in ("mirror.toml", "wanted", "fresh"))
    config.write_text(tomli_w.dumps({"collateral": vendors.settings()}))
    other = Site(shutil.copytree(site.directory, tmp_path / "other"))
    with site:
        for tee, guest in guests.items():
            site.told_to_wait(Bare(guest), tee)
        items = json.loads(site.collateral("status", "--json").stdout)["items"]
        assert {item["state"] for item in items} == {"wanted"}
        assert site.collateral("export", wanted).returncode == 0
        assert vendors.heard == []
        options = ("--config", config, "--simulator", machine.directory)
        result = command("admin", "collateral", "fetch", wanted, "--to", fresh, *options)
        assert result.returncode == 0, result.stdout + result.stderr

        good = bundles.load(fresh)
        forged = [
            item._replace(bodies=(flipped(item.bodies[0], -9),))
            if item.want.kind == "snp-vcek"
            else item
            for item in good
        ]
        bundles.save(fresh, forged)
        result = site.collateral("import", fresh)
        assert (result.returncode, result.stderr.count("refused: ")) == (1, 1)
        assert "the VCEK" in result.stderr
        assert site.attest(["dev/tdx"], Bare(guests["tdx"])).keys
        assert site.told_to_wait(Bare(machine)).rules == {"snp.certificate_missing"}
        with site.member() as operator:
            stored, _, refusals = operator.import_collateral(good)
            assert (stored, refusals) == (1, [])
            assert site.attest(["dev/snp"], Bare(machine)).keys
            carried = operator.export_collateral()
    with other:
        with other.member() as operator:
            assert operator.import_collateral(carried)[2] == []
        other.process.kill()
    with other:
        assert other.attest(["dev/snp"], Bare(machine)).keys


@pytest.mark.parametrize("tee", ["snp", "tdx"])
def test_an_owner_completes_bare_evidence_without_a_broker(tee, vendors, machine, tmp_path):
    guest = guest_of(machine, tee)
    vendors.publish(guest, trusting(machine))
    guest = guest.save(tmp_path / "simulator")
    bare, whole, config = (tmp_path / name for name in ("bare", "whole", "mirror.toml"))
    write_evidence(bare, policies.gather([], Bare(guest)))
    config.write_text(tomli_w.dumps({"collateral": vendors.settings()}))
    simulator = ("--simulator", guest.directory)
    assert "keyvouch admin collateral fetch" in command("policy", "draft", bare, *simulator).stderr
    fetch = ("admin", "collateral", "fetch", bare, "--complete", whole, "--config", config)
    if tee == "snp":
        vendors.down = True
        result = command(*fetch, *simulator)
        assert (result.returncode, whole.exists()) == (3, False)
        assert "HTTP 503" in result.stdout
        vendors.down = False
    result = command(*fetch, *simulator)
    assert result.returncode == 0, result.stdout + result.stderr
    result = command("policy", "draft", whole, *simulator)
    assert (result.returncode, result.stderr) == (0, "")
