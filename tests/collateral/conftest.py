import shutil
from contextlib import closing

import pytest

from tests.collateral.mocks import Vendors
from tests.collateral.sites import Site


@pytest.fixture(scope="session")
def machine(keyvouch_session):
    return keyvouch_session.machine


@pytest.fixture
def vendors():
    with closing(Vendors()) as opened:
        yield opened


@pytest.fixture(scope="session")
def _empty_site(tmp_path_factory, machine):
    site = Site(tmp_path_factory.mktemp("template") / "broker").init("--accept-simulators")
    with site:
        site.create_keys(machine)
    return site.directory


@pytest.fixture
def site(_empty_site, tmp_path):
    """A stopped broker that holds no collateral, with the keys dev/snp and dev/tdx."""
    return Site(shutil.copytree(_empty_site, tmp_path / "broker"))
