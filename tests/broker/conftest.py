import shutil

import pytest

from tests.broker.by_hand import OwnBroker, connect, fresh_name


@pytest.fixture
def box(keyvouch_session):
    return keyvouch_session


@pytest.fixture
def connection(box):
    with connect(box) as opened:
        yield opened


@pytest.fixture(scope="session")
def policy(keyvouch_session):
    return keyvouch_session.draft_policy()


@pytest.fixture(scope="session")
def fleet_policy(policy):
    """The drafted policy, for any chip."""
    lines = policy.splitlines()
    return "\n".join('machines = "any"' if x.startswith("machines") else x for x in lines)


@pytest.fixture
def key(box, policy):
    return box.create_key(fresh_name(), policy)


@pytest.fixture(scope="session")
def _stopped_broker(tmp_path_factory, fleet_policy):
    broker = OwnBroker(tmp_path_factory.mktemp("template") / "broker").init("--accept-simulators")
    with broker:
        broker.admit_dev()
        with broker.member() as owner:
            owner.create_key("dev/model", test=True)
            owner.set_policy("dev/model", fleet_policy)
    return broker.directory


@pytest.fixture
def own(_stopped_broker, tmp_path):
    """A stopped broker with the test key dev/model, which the sandbox's machines may have."""
    return OwnBroker(shutil.copytree(_stopped_broker, tmp_path / "broker"))
