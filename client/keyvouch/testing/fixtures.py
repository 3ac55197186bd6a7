"""A pytest plugin. One broker serves the whole session, and each test gets keys of its own."""

import secrets
from collections.abc import Iterator

import pytest

from keyvouch.sandbox.box import Sandbox
from keyvouch.sandbox.lifecycle import OWNER


@pytest.fixture(scope="session")
def keyvouch_gpus() -> int:
    """Override this to give the sandbox's machine from 0 to 8 GPUs."""
    return 1


@pytest.fixture(scope="session")
def keyvouch_session(
    tmp_path_factory: pytest.TempPathFactory, keyvouch_gpus: int
) -> Iterator[Sandbox]:
    """The running sandbox. The environment is left alone."""
    with Sandbox(tmp_path_factory.mktemp("keyvouch"), gpus=keyvouch_gpus) as sandbox:
        yield sandbox


@pytest.fixture
def keyvouch_sandbox(keyvouch_session: Sandbox, monkeypatch: pytest.MonkeyPatch) -> Sandbox:
    """The running sandbox, with the environment set for `keyvouch.attest` and subprocesses."""
    for name, value in keyvouch_session.environment.items():
        monkeypatch.setenv(name, value)
    return keyvouch_session


@pytest.fixture
def keyvouch_key(keyvouch_sandbox: Sandbox) -> str:
    """The name of a new test key whose policy admits the sandbox's machine."""
    return keyvouch_sandbox.create_key(f"{OWNER}/test-{secrets.token_hex(6)}")
