from tests.stores.conftest import _small_blocks, place, store

__all__ = ["_small_blocks", "place", "store"]
