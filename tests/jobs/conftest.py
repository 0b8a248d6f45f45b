import shutil
import tempfile

import pytest

from tests.jobs.hosts import ENTRYPOINTS, Host, free_port


@pytest.fixture
def short_folder():
    """Ray keeps sockets in its temporary folder, whose path must therefore be short."""
    folder = tempfile.mkdtemp(prefix="rx", dir="/tmp")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="package")
def laptop(tmp_path_factory):
    """A host on which local.sh has started a cluster, on loopback."""
    temp = tempfile.mkdtemp(prefix="rx", dir="/tmp")
    host = Host(
        tmp_path_factory.mktemp("laptop"),
        RAY_TMPDIR=temp,
        HOST_IP="127.0.0.1",
        GCS_PORT=free_port(),
        DASHBOARD_PORT=free_port(),
        NUM_GPUS=0,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0,  # Or Ray's own commands swap 127.0.0.1 for another address.
    )
    try:
        host.address = host.run("bash", ENTRYPOINTS / "local.sh").stdout.strip()
        host.token = (host.home / ".ray" / "auth_token").read_text()
        host.serve_port = free_port()
        yield host
    finally:
        host.run("bash", ENTRYPOINTS / "local.sh", "down")
        shutil.rmtree(temp)
