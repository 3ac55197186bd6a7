"""The vendors' services on loopback. Their answers come from simulated machines."""

import base64
import json
import re
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, urlsplit

from cryptography.x509 import ocsp

from keyvouch_attest.evidence import Machine
from keyvouch_attest.nvidia.device import verify_device
from keyvouch_attest.nvidia.firmware import read_firmware
from keyvouch_attest.nvidia.report import parse_report
from keyvouch_attest.pki.inquiry import Inquiry

SERVICES = ("amd", "intel", "nvidia_rim", "nvidia_ocsp")
_TCB_BYTES = {
    "Turin": {"fmcSPL": 0, "blSPL": 1, "teeSPL": 2, "snpSPL": 3, "ucodeSPL": 7},
    "Genoa": {"blSPL": 0, "teeSPL": 1, "snpSPL": 6, "ucodeSPL": 7},
}
_UNAUTHORIZED = bytes.fromhex("30030a0106")


class Bare(Machine):
    """A guest that brings only what its hardware gives, and the files named in `also`."""

    def __init__(self, machine, *also):
        self._machine, self._also = machine, also

    def gpu_state(self):
        return self._machine.gpu_state()

    def report_devices(self, nonce):
        return tuple(_only(part, "chain.pem") for part in self._machine.report_devices(nonce))

    def report_cpu(self, report_data):
        return _only(self._machine.report_cpu(report_data), *self._also)


def _only(part, *names):
    return replace(part, attachments={n: b for n, b in part.attachments.items() if n in names})


@dataclass
class Answer:
    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    drip_seconds: float = 0  # between bytes


@dataclass
class Heard:
    item: tuple
    path: str
    headers: dict
    time: float


class Vendors:
    """Items are named by tuples that start with their kind, such as ("rim", its id)."""

    def __init__(self, tls=None):
        self.items, self.heard = {}, []
        self.scripts = defaultdict(deque)  # by kind: what to answer first
        self.down = False
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.vendors, self._server.handle_error = self, lambda *_: None
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def settings(self, **changes):
        each = {
            name: {"url": f"{self.url}/{name}", "requests_per_second": 500} for name in SERVICES
        }
        return {"retry_seconds": 0.01, **each, **changes}

    def asked(self, kind):
        return [each for each in self.heard if each.item[0] == kind]

    def publish(self, machine, trust, product="Genoa"):
        self.publish_parts(
            [machine.report_cpu(bytes(64)), *machine.report_devices(bytes(32))], trust, product
        )

    def publish_parts(self, parts, trust, product="Genoa"):
        for part in parts:
            if "snp" in part.kind:
                self._publish_amd(part, product)
            elif "tdx" in part.kind:
                self._publish_intel(part.attachments)
            else:
                self._publish_nvidia(part, Inquiry(trust))

    def _publish_amd(self, part, product):
        report = part.attachments["hcl-report.bin"][32:] if "azure" in part.kind else part.report
        chip = report[0x1A0:0x1E0][: 8 if product == "Turin" else 64].hex()
        places = _TCB_BYTES.get(product, _TCB_BYTES["Genoa"])
        levels = frozenset((name, str(report[0x180 + at])) for name, at in places.items())
        kind = "vcek" if "vcek.der" in part.attachments else "vlek"
        if kind == "vcek":
            self.items["vcek", product, chip, levels] = Answer(part.attachments["vcek.der"])
        self.items["cert_chain", kind, product] = Answer(part.attachments["chain.pem"])
        self.items["crl", kind, product] = Answer(part.attachments["crl.der"])

    def _publish_intel(self, files):
        chain = quote(files["tcb-signing-chain.pem"], safe="")
        info = json.loads(files["tcb-info.json"])["tcbInfo"]
        for number in (None, str(info["tcbEvaluationDataNumber"])):
            self.items["tcb", info["fmspc"].lower(), number] = Answer(
                files["tcb-info.json"], headers={"TCB-Info-Issuer-Chain": chain}
            )
            self.items["identity", number] = Answer(
                files["qe-identity.json"], headers={"SGX-Enclave-Identity-Issuer-Chain": chain}
            )
        self.items["pckcrl", "platform", "der"] = Answer(files["pck-crl.der"])
        self.items[("rootcacrl",)] = Answer(files["root-crl.der"].hex().encode())

    def _publish_nvidia(self, part, inquiry):
        device = verify_device(part.attachments["chain.pem"], inquiry)
        firmware = read_firmware(parse_report(part.report), device)
        ids = {"driver-rim.xml": firmware.driver_rim_id, "vbios-rim.xml": firmware.vbios_rim_id}
        for name, body in part.attachments.items():
            if name in ids:
                wrapped = {"id": ids[name], "rim": base64.b64encode(body).decode()}
                self.items["rim", ids[name]] = Answer(json.dumps(wrapped).encode())
            elif name.startswith("ocsp/"):
                self.items[_certificate_id(ocsp.load_der_ocsp_response(body))] = Answer(body)

    def answer(self, path, headers, body):
        item = _item(path, headers, body)
        self.heard.append(Heard(item, path, headers, time.time()))
        if self.down:
            return Answer(status=503)
        absent = Answer(_UNAUTHORIZED) if item[0] == "ocsp" else Answer(status=404)
        usual = self.items.get(item, absent)
        script = self.scripts[item[0]]
        return script.popleft()(usual, path) if script else usual


def _certificate_id(message):
    return "ocsp", message.issuer_name_hash, message.issuer_key_hash, message.serial_number


def _item(path, headers, body):
    url = urlsplit(path)
    query = {name: value for name, (value,) in parse_qs(url.query).items()}
    number = query.get("tcbEvaluationDataNumber")
    route = url.path.removeprefix("/moved")
    if route == "/nvidia_ocsp" and headers.get("Content-Type") == "application/ocsp-request":
        return _certificate_id(ocsp.load_der_ocsp_request(body))
    for pattern, item in {
        r"/amd/(v[cl]ek)/v1/(\w+)/(cert_chain|crl)": lambda m: (m[3], m[1], m[2]),
        r"/amd/vcek/v1/(\w+)/(\w+)": lambda m: ("vcek", m[1], m[2], frozenset(query.items())),
        r"/nvidia_rim/v1/rim/(.+)": lambda m: ("rim", m[1]),
        "/intel/tdx/certification/v4/tcb": lambda m: ("tcb", query["fmspc"], number),
        "/intel/tdx/certification/v4/qe/identity": lambda m: ("identity", number),
        "/intel/sgx/certification/v4/pckcrl": lambda m: ("pckcrl", query["ca"], query["encoding"]),
        "/intel/sgx/certification/v4/rootcacrl": lambda m: ("rootcacrl",),
    }.items():
        if match := re.fullmatch(pattern, route):
            return item(match)
    return ("unknown",)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.server.vendors.answer(self.path, dict(self.headers), body)
        self.send_response(answer.status)
        for name, value in {"Content-Length": len(answer.body), **answer.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if not answer.drip_seconds:
            self.wfile.write(answer.body)
            return
        for byte in answer.body:
            self.wfile.write(bytes([byte]))
            time.sleep(answer.drip_seconds)

    do_POST = do_GET  # noqa: N815

    def log_message(self, *_):
        pass
