"""Real trainers lose their disk twice, go on from the archive alone, and end as an unbroken run."""

import shutil
from functools import partial

import pytest

from tests.trainers.support import result_of

pytestmark = pytest.mark.trainers

train = partial(result_of, "train_others.py")


@pytest.mark.parametrize("trainer", ["lightning", "stable_baselines", "script", "megatron"])
def test_training_goes_on_from_the_archive_alone(folder_archive, tmp_path, trainer):
    _, unbroken = train(trainer, tmp_path / "unbroken", 12)
    folder = tmp_path / "exp"

    for last_step in (4, 8, 12):
        checkpoint = folder_archive("resume", folder).out.split()
        first, figure = train(trainer, folder, last_step, *checkpoint)
        assert first == last_step - 3
        folder_archive("archive", folder)
        shutil.rmtree(folder)

    assert figure == pytest.approx(unbroken)
