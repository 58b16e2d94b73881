from tests.stores.conftest import _small_blocks, place, plain_route, store

__all__ = ["_small_blocks", "place", "plain_route", "store"]
