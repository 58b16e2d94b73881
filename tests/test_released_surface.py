"""What commit 6c1d379 released keeps working. Names may be added, never removed or moved.

The fixture is what `whole_surface` returned at that commit. Never regenerate it.
"""

import json

import pytest

from tests.support import PROJECT
from tests.surface import whole_surface

RELEASED = json.loads((PROJECT / "tests/fixtures/surface-6c1d379.json").read_text())


@pytest.fixture(scope="module")
def surface(tmp_path_factory):
    return whole_surface(tmp_path_factory.mktemp("surface"))


@pytest.mark.parametrize("part", RELEASED)
def test_nothing_released_is_gone(surface, part):
    gone = {
        name: sorted(set(released) - set(surface[part].get(name, ())))
        for name, released in RELEASED[part].items()
    }

    assert gone == {name: [] for name in RELEASED[part]}
