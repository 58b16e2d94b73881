from tests.catalog.conftest import ckptflow, folder, sample

__all__ = ["ckptflow", "folder", "sample"]
