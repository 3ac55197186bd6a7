"""The whole story, told by running the commands that a user would run."""

import shlex
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np

from keyvouch import tensors
from keyvouch.sandbox.box import Sandbox
from keyvouch_attest.errors import Denied, KeyvouchError
from keyvouch_attest.terminal import say

_KEY = "dev/tiny"
_MODEL = Path("model.safetensors")
_SEALED = "model.sealed"


def tell_story() -> None:
    say("Starting a broker, and a simulated SEV-SNP machine with 8 GPUs.")
    with (
        tempfile.TemporaryDirectory(prefix="keyvouch-demo-") as directory,
        chdir(directory),
        Sandbox("sandbox", gpus=8) as box,
    ):
        weights = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
        _owner_seals(box, weights)
        _job_loads(box, weights)
        _wrong_machine_is_denied(box)
        _auditor_verifies(box)
    say("", "That was all simulated. To try your own: keyvouch sandbox box -- bash")


def _owner_seals(box: Sandbox, weights: np.ndarray) -> None:
    say("", "1. The owner seals a model, and says which machines may open it.")
    with _MODEL.open("wb") as file:
        tensors.save({"weights": weights}, file, None)
    _show(box, f"key create {_KEY}")
    _show(box, f"seal {_MODEL} {_SEALED} --key {_KEY}")
    _MODEL.unlink()
    say("   $ keyvouch policy draft > policy.toml")
    Path("policy.toml").write_text(box.run("policy", "draft").stdout)
    _show(box, f"policy set {_KEY} policy.toml")


def _job_loads(box: Sandbox, weights: np.ndarray) -> None:
    say("", "2. A job proves its CPU and GPUs, gets the key, and loads the weights.")
    with box.attest([_KEY], label="demo") as job:
        loaded = job.load_safetensors(_SEALED)["weights"]
    if not np.array_equal(loaded, weights):
        raise KeyvouchError("the job loaded other weights than the owner sealed")
    say(f"   Loaded {loaded.size:,} weights, equal to the owner's. Log entry: {job.log_index}")


def _wrong_machine_is_denied(box: Sandbox) -> None:
    say("", "3. A machine that is open to a debugger and lacks a GPU is denied.")
    try:
        box.attest([_KEY], faults=["debug", "missing-gpu"], label="demo")
    except Denied as denial:
        say(*(f"   {reason}" for reason in denial.reasons))
    else:
        raise KeyvouchError("the wrong machine was given the key")


def _auditor_verifies(box: Sandbox) -> None:
    say("", "4. An auditor exports the log, and checks it offline.")
    _show(box, "audit export log")
    _show(box, "audit verify log")
    say("", "5. Someone changes a job's name in a copy of the log, and is caught.")
    shutil.copytree("log", "edited")
    for bundle in Path("edited/tile/entries").rglob("*"):
        if bundle.is_file():
            bundle.write_bytes(bundle.read_bytes().replace(b"demo", b"test", 1))
    _show(box, "audit verify edited", status=1)


def _show(box: Sandbox, command: str, status: int = 0) -> None:
    say(f"   $ keyvouch {command}")
    result = box.run(*shlex.split(command), check=False)
    say(*(f"   {line}" for line in (result.stdout + result.stderr).splitlines()))
    if result.returncode != status:
        raise KeyvouchError(f"the command exited with {result.returncode}, not {status}")
