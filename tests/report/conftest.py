import shutil

import pytest

from tests.catalog.conftest import ckptflow, folder, sample
from tests.report.browser import running_browser

__all__ = ["ckptflow", "folder", "sample"]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if program is None:
        pytest.skip("no chromium on the PATH")
    with running_browser(program, tmp_path_factory.mktemp("chromium")) as running:
        yield running
