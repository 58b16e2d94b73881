import pytest

from ckptflow.cli.main import execute
from tests.conftest import PROJECT


@pytest.fixture
def ckptflow(capsys, monkeypatch):
    """Run a command line; returns its exit status, output and error output."""
    monkeypatch.delenv("COLUMNS", raising=False)

    def run(*arguments):
        capsys.readouterr()
        status = execute([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def folder(tmp_path):
    """The default catalog."""
    return tmp_path / "ckptflow-archive" / "catalog"


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """The catalog that a real pass makes of the examples."""
    archive = tmp_path_factory.mktemp("sample")
    sources = [str(PROJECT / "examples" / name) for name in ("tf-state.txt", "hf-trainer")]
    assert execute(["run", "--direct", *sources, "--archive", str(archive)]) == 0
    return archive / "catalog"
