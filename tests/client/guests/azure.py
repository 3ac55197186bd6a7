"""An Azure confidential VM: swtpm behind a device file, a paravisor, and a metadata service."""

import base64
import hashlib
import json
import os
import shutil
import socket
import ssl
import struct
import subprocess
import threading
import time
import tty
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

from cryptography.hazmat.primitives.serialization import load_pem_public_key

from keyvouch.collectors.system import System
from tests.shared import require

REPORT_INDEX, USER_DATA_INDEX, AK = "0x01400001", "0x01400002", "0x81000003"
SNP, TRUSTED_LAUNCH, TDX = 2, 3, 4
ASSET_TAG = "sys/class/dmi/id/chassis_asset_tag"

_NV_READ, _QUOTE = bytes.fromhex("0000014e"), bytes.fromhex("00000158")
_AK_ATTRIBUTES = "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|restricted|sign"


def _base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class Swtpm:
    """A TPM with Azure's attestation key and report index."""

    def __init__(self, folder):
        self._folder, self._socket = folder, folder / "tpm"

    @classmethod
    @contextmanager
    def running(cls, folder):
        require(shutil.which("swtpm") and shutil.which("tpm2_quote"), "swtpm or tpm2-tools")
        tpm = cls(folder)
        command = [
            *("swtpm", "socket", "--tpm2", "--tpmstate", f"dir={folder}"),
            *("--server", f"type=unixio,path={tpm._socket}"),
            *("--ctrl", f"type=unixio,path={tpm._socket}.ctrl"),
            *("--flags", "not-need-init,startup-clear"),
        ]
        with subprocess.Popen(
            command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        ) as process:
            try:
                sockets = (tpm._socket, tpm._socket.with_suffix(".ctrl"))
                while process.poll() is None and not all(path.exists() for path in sockets):
                    time.sleep(0.01)
                tpm._provision()
                yield tpm
            finally:
                process.terminate()

    def _provision(self):
        context, public = self._folder / "ak.ctx", self._folder / "ak.pem"
        scheme = "rsa2048:rsassa-sha256:null"
        self.run("createprimary", "-Ce", "-G", scheme, "-a", _AK_ATTRIBUTES, "-c", context)
        self.run("evictcontrol", "-c", context, AK)
        self.run("flushcontext", "--transient-object")
        self.run("readpublic", "-c", AK, "-f", "pem", "-o", public)
        self.modulus = load_pem_public_key(public.read_bytes()).public_numbers().n.to_bytes(256)
        self.run("nvdefine", REPORT_INDEX, "-Co", "-s", "2048", "-a", "ownerread|ownerwrite")
        self.store_report(b"")

    def store_report(self, report):
        self.run("nvwrite", REPORT_INDEX, "-Co", "-i-", data=report.ljust(2048, b"\0"))

    def run(self, tool, *arguments, data=b""):
        command = [f"tpm2_{tool}", f"--tcti=swtpm:path={self._socket}", *arguments]
        return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout

    def send(self, command):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self._socket))
            connection.sendall(command)
            with connection.makefile("rb") as answers:
                return _message(answers)


def _message(stream):
    header = stream.read(6)
    return header + stream.read(int.from_bytes(header[2:]) - 6)


class AzureVm(ExitStack):
    """`machine` is a plain simulated SNP or TDX one, which signs what the paravisor asks."""

    def __init__(self, root, tpm, machine, report_type=SNP):
        super().__init__()
        self.tpm, self.machine, self.report_type = tpm, machine, report_type
        self.reads_before_renewal = self.torn_reports = self.extensions_after_quotes = 0
        self.requests, self.http_status, self.changed_fields = [], 200, {}
        self._renew(bytes(64))
        (root / ASSET_TAG).parent.mkdir(parents=True)
        (root / ASSET_TAG).write_text("7783-7084-3265-9085-8269-3286-77\n")
        (root / "usr/bin").mkdir(parents=True)
        for tool in ("getcap", "nvdefine", "nvread", "nvwrite", "pcrread", "quote"):
            (root / f"usr/bin/tpm2_{tool}").symlink_to(shutil.which(f"tpm2_{tool}"))
        (root / "dev").mkdir()
        (root / "dev/tpmrm0").symlink_to(self._start_device())
        self.system = System(root, self._start_metadata())

    def _start_device(self):
        ours, theirs = os.openpty()
        tty.setraw(theirs)
        self._start(self._relay, ours)
        self.callback(os.close, theirs)
        return os.ttyname(theirs)

    def _start(self, work, argument):
        thread = threading.Thread(target=work, args=[argument], daemon=True)
        thread.start()
        self.callback(thread.join)

    def _relay(self, device):
        with os.fdopen(device, "rb") as commands, suppress(OSError):  # EIO, once it is closed
            while command := _message(commands):
                code, handle, offset = command[6:10], command[14:18], command[-2:]
                if (code, f"0x{handle.hex()}", offset) == (_NV_READ, REPORT_INDEX, b"\0\0"):
                    self._on_report_read()
                answer = self.tpm.send(command)
                if code == _QUOTE and self.extensions_after_quotes:
                    self.extensions_after_quotes -= 1
                    self.tpm.run("pcrextend", f"10:sha256={'ab' * 32}")
                os.write(device, answer)

    def _on_report_read(self):
        if self.reads_before_renewal:
            self.reads_before_renewal -= 1
        else:
            self._renew(self.tpm.run("nvread", USER_DATA_INDEX, "-Co", "-s", "64"))

    def _renew(self, user_data):
        key = {"kid": "HCLAkPub", "kty": "RSA", "e": "AQAB", "n": _base64url(self.tpm.modulus)}
        configuration = {"console-enabled": True, "secure-boot": True, "tpm-enabled": True}
        configuration["vmUniqueId"] = "00000000-0000-4000-8000-000000000001"
        fields = {"keys": [key], "vm-configuration": configuration}
        claims = json.dumps(fields | {"user-data": user_data.hex().upper()}).encode()
        report_data = hashlib.sha256(b"older" if self.torn_reports else claims).digest() + bytes(32)
        self.torn_reports -= bool(self.torn_reports)
        self.signed = self.machine.report_cpu(report_data)
        td_report = (b"\x81".ljust(128, b"\0") + report_data).ljust(1184, b"\0")
        self._hardware = td_report if self.report_type == TDX else self.signed.report
        header = struct.pack("<4sIII16x", b"HCLA", 2, 1236 + len(claims), 2)
        runtime = struct.pack("<5I", 20 + len(claims), 1, self.report_type, 1, len(claims))
        self.tpm.store_report(header + self._hardware + runtime + claims)

    def _start_metadata(self):
        vm = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                vm.requests.append(self.path)
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                fields = vm._answer(f"{self.command} {self.path}", self.headers, body)
                self.send_response(vm.http_status if fields else 400)
                self.send_header("Location", "/moved")
                self.end_headers()
                with suppress(ConnectionError):
                    self.wfile.write(json.dumps(fields | vm.changed_fields).encode())

            do_POST = do_GET  # noqa: N815

            def log_message(self, *_):
                pass

        server = self.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
        self._start(server.serve_forever, 0.01)
        self.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    def _answer(self, request, headers, body):
        if request == "GET /metadata/THIM/amd/certification" and headers["Metadata"] == "true":
            return {
                "vcekCert": ssl.DER_cert_to_PEM_cert(self.signed.attachments["vcek.der"]),
                "certificateChain": self.signed.attachments["chain.pem"].decode(),
                "tcbm": self.signed.report[0x180:0x188][::-1].hex().upper(),
                "cacheControl": "86400",
            }
        asked = {"report": _base64url(self._hardware[:1024])}
        if request == "POST /acc/tdquote" and json.loads(body) == asked:
            return {"quote": _base64url(self.signed.report)}
        return {}
