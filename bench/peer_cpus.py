"""Verifies one CPU's evidence offline with a peer, and prints the seconds for each line of input.

Usage: peer_cpus.py dcap-qvl|tinfoil|omne-attest FOLDER UNIX_TIME
"""

import hashlib
import json
import ssl
import statistics
import sys
import timeit
import warnings
from pathlib import Path

PEER, CASE, NOW = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])


def certificates(pem):
    end = "-----END CERTIFICATE-----"
    return [f"{block.strip()}\n{end}\n" for block in pem.split(end)[:-1]]


def dcap_qvl():
    import dcap_qvl

    def signed(name):
        text = (CASE / name).read_text()
        inner = text[text.index(":") + 1 : text.rindex(',"signature"')]
        return inner, bytes.fromhex(json.loads(text)["signature"])

    quote, signer = (CASE / "quote.bin").read_bytes(), (CASE / "tcb-signing-chain.pem").read_text()
    chain = certificates(quote[quote.index(b"-----BEGIN") :].decode())
    collateral = dcap_qvl.QuoteCollateralV3(
        "".join(chain[1:]),
        (CASE / "root-crl.der").read_bytes(),
        (CASE / "pck-crl.der").read_bytes(),
        signer,
        *signed("tcb-info.json"),
        signer,
        *signed("qe-identity.json"),
    )
    return lambda: dcap_qvl.verify(quote, collateral, NOW).status == "UpToDate"


def tinfoil():
    from tinfoil.attestation.abi_sev import Report
    from tinfoil.attestation.verify_sev import CertificateChain, verify_attestation

    raw, vcek = (CASE / "report.bin").read_bytes(), (CASE / "vcek.der").read_bytes()

    def work():
        report = Report(raw)
        # Given the VCEK, it fetches nothing.
        return verify_attestation(CertificateChain.from_report(report, vcek_der=vcek), report)

    return work


def omne_attest():
    from omne_attest import snp

    raw, vcek = (CASE / "report.bin").read_bytes(), (CASE / "vcek.der").read_bytes()
    ask, ark = map(ssl.PEM_cert_to_DER_cert, certificates((CASE / "chain.pem").read_text()))
    pin, policy = hashlib.sha256(ark).digest(), snp.Policy(max_vmpl=3)
    return lambda: snp.verify(raw, vcek, ask, ark, pin, policy)


warnings.simplefilter("ignore")  # about AMD's serial number 0
work = {"dcap-qvl": dcap_qvl, "tinfoil": tinfoil, "omne-attest": omne_attest}[PEER]()
assert work()
for line in sys.stdin:
    print(statistics.median(timeit.repeat(work, number=1, repeat=int(line))), flush=True)
