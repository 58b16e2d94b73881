"""A model that was saved without its tensors."""

import pytest

from ckptflow.formats.common.reader import Reader
from ckptflow.formats.containers.empty_model import empty_model
from tests.formats import builders as b
from tests.values import builders as v
from tests.values.support import only_save

EMPTY, FULL = {"fc.weight": v.noise(0)}, {"fc.weight": v.noise(4)}
OPTIMIZER = v.adam(v.noise(4))


def problems(folder):
    source, root, save = only_save(folder)
    return [problem.kind for problem in empty_model(Reader(source, root, save, [], deep=False))]


@pytest.mark.parametrize(
    ("content", "is_empty"),
    [
        ({}, True),
        (EMPTY, True),
        ({"model": {}, "optimizer": OPTIMIZER, "step": 3}, True),
        ({"state_dict": EMPTY, "optimizer_states": [OPTIMIZER]}, True),
        (FULL, False),
        ({"model": FULL | {"other.weight": v.noise(0)}}, False),
        ({"state_dict": {}, "adapter": FULL}, False),
        ({"table": [[0.5]]}, False),
    ],
)
def test_torch_files(tmp_path, content, is_empty):
    b.write(tmp_path, {"model_3.pt": v.torch_file(content)})
    assert problems(tmp_path) == ["truncated"] * is_empty


@pytest.mark.parametrize("tensors", [{}, EMPTY])
def test_an_empty_export_counts_unless_deepspeed_has_the_weights(tmp_path, tensors):
    folder = b.trainer_checkpoint(tmp_path, 3)
    assert problems(tmp_path) == []
    b.write(folder, {"model.safetensors": v.safetensors_file(tensors)})
    assert problems(tmp_path) == ["truncated"]
    b.deepspeed_checkpoint(folder, 3, stage=3)
    assert problems(tmp_path) == []
