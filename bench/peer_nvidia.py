"""NVIDIA's Python verifier, from its own environment: for each line, verify one H100 eight times.

It has no caches, so that is the work of eight GPUs. It runs only the offline steps: report,
chain, both RIMs and the comparison. Its log goes to the working directory.
"""

import logging
import sys
from datetime import datetime
from pathlib import Path

from cryptography import x509
from OpenSSL import crypto
from verifier.attestation import AttestationReport
from verifier.cc_admin_utils import CcAdminUtils
from verifier.config import HopperSettings
from verifier.rim import RIM
from verifier.verifier import Verifier

case, at, driver, vbios = Path(sys.argv[1]), datetime.fromisoformat(sys.argv[2]), *sys.argv[3:]
raw, pem = (case / "report.bin").read_bytes(), (case / "chain.pem").read_bytes()
texts = {name: (case / f"{name}-rim.xml").read_text() for name in ("driver", "vbios")}


class CheckAtCapture(crypto.X509StoreContext):
    """The recorded RIMs' signers have expired, and the peer takes no time argument."""

    def __init__(self, store, certificate):
        store.set_time(at)
        super().__init__(store, certificate)


def verify():
    settings = HopperSettings()
    report = AttestationReport(raw, settings)
    chain = list(map(crypto.X509.from_cryptography, x509.load_pem_x509_certificates(pem)))
    fwid = report.get_response_message().get_opaque_data().get_data("OPAQUE_FIELD_ID_FWID")
    assert CcAdminUtils.verify_gpu_certificate_chain(chain, settings, fwid.hex())[0]
    assert CcAdminUtils.verify_attestation_report(
        report, chain[0], raw[4:36], driver, vbios.lower(), settings
    )
    rims = [RIM(name, settings, content=text) for name, text in texts.items()]
    for rim, version in zip(rims, (driver, vbios.lower()), strict=True):
        assert rim.verify(version, settings)[0]
    assert Verifier(report, *rims, settings=settings).verify(settings)


logging.disable()
crypto.X509StoreContext = CheckAtCapture
# The one step that would ask NVIDIA's service.
CcAdminUtils.ocsp_certificate_chain_validation = lambda *_: (True, "", "good", None)
for _ in sys.stdin:
    for _ in range(8):
        verify()
    print("done", flush=True)
