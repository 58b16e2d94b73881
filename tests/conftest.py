import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import pytest

pytest_plugins = ["tests.servers", "tests.shortcuts"]
pytest.register_assert_rewrite("tests.support", "tests.flows.on_cloud", "tests.stores.cycle")

PROJECT = Path(__file__).resolve().parent.parent
SLOWEST = (
    "tests/watching/test_harmless.py",
    *("tests/deployments/", "tests/flows/", "tests/simulation/", "tests/pipeline/"),
    *("tests/test_docs.py", "tests/test_installing.py", "tests/commands/", "tests/transfer/"),
)
ON_DISK_IF_SLOW = ("tests/transfer/", "tests/workdir/", "tests/commands/test_restore.py")

for name in [name for name in os.environ if name.startswith(("CKPTFLOW_", "AWS_", "AZURE_"))]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testkey123",
    AWS_SECRET_ACCESS_KEY="testsecret123456",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    # Neither is an address, and with them no default credentials are looked for.
    AZURE_STORAGE_CONNECTION_STRING="none",
    STORAGE_EMULATOR_HOST="none",
    DO_NOT_TRACK="1",
    GX_ANALYTICS_ENABLED="false",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
)


def pytest_configure():
    """Scratch folders go to memory if there is room: on a disk, every write waits for a sync."""
    memory = "/dev/shm"
    if not os.access(memory, os.W_OK):
        return
    if shutil.disk_usage(memory).free > 4 << 30 and not os.statvfs(memory).f_flag & os.ST_NOEXEC:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", memory)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that parallel workers end together."""
    items.sort(key=lambda item: [not item.nodeid.startswith(place) for place in SLOWEST])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs all that tests need, so a skip there would hide a test that never runs."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]}, though CI is set"
    return report


@pytest.fixture
def tmp_path(tmp_path, request, thorough):
    """pytest's own, which may be in memory, unless the test is to meet a real disk."""
    moves_files = request.node.nodeid.startswith(ON_DISK_IF_SLOW)
    if not (request.node.get_closest_marker("real_disk") or (thorough and moves_files)):
        yield tmp_path
        return
    with tempfile.TemporaryDirectory(prefix="ckptflow-test-") as folder:
        (own := Path(folder, "test").resolve()).mkdir()  # what is put beside it goes too
        yield own


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    """The default archive and config file are relative to the working directory."""
    monkeypatch.setenv("XDG_STATE_HOME", f"{tmp_path}-state")
    monkeypatch.delenv("COLUMNS", raising=False)  # xdist sets it
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def corpus():
    """Public files that are not ours to pass on. They are read where they lie."""
    folder = PROJECT.parent / "shared/corpus"
    if not folder.is_dir():
        pytest.skip("no shared/corpus beside the checkout")
    return folder


@pytest.fixture
def real_run(tmp_path):
    """Unpack a run that a real framework wrote, with its mtimes."""

    def unpack(name, into=tmp_path / "src"):
        with tarfile.open(PROJECT / "tests/data/runs" / f"{name}.tar.gz") as tar:
            tar.extractall(into, filter="tar")
        return into / name

    return unpack


@pytest.fixture
def archive(location):
    """A fresh archive, once in a folder and once on S3."""
    from tests.support import Archive

    return Archive(location)


@pytest.fixture
def folder_archive(tmp_path):
    from tests.support import Archive

    return Archive(tmp_path / "archive")


@pytest.fixture
def trainer(tmp_path):
    from tests.support import Trainer

    return Trainer(tmp_path / "exp")


@pytest.fixture
def hosts(folder_archive, tmp_path, monkeypatch):
    """Run a command on a host. Its disk is the folder of its name, which the others cannot see."""

    def run(host, *arguments, status=0):
        monkeypatch.setenv("CKPTFLOW_HOST", host)
        others = [tmp_path / name for name in "abc" if name != host and (tmp_path / name).exists()]
        for folder in others:
            folder.rename(folder.with_suffix(".hidden"))
        try:
            return folder_archive(*arguments, status=status)
        finally:
            for folder in others:
                folder.with_suffix(".hidden").rename(folder)

    return run


@pytest.fixture
def s3(proxy, monkeypatch):
    from tests.support import Archive

    monkeypatch.setenv("CKPTFLOW_S3__TIMEOUT", "60")  # a request that is kept back is not repeated
    return Archive(proxy.location)
