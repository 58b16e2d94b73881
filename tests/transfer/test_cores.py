"""The default number of threads."""

import pytest

from ckptflow.transfer import cores


@pytest.mark.parametrize(
    ("allowed", "quota", "jobs"),
    [
        (2, None, 8),
        (100, None, 25),
        (100, "max 100000\n", 25),
        (100, "400000 100000\n", 8),
        (100, "6400000 100000\n", 16),
        (384, None, 32),
    ],
)
def test_a_quarter_of_the_cores_that_it_may_use(tmp_path, monkeypatch, allowed, quota, jobs):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(allowed), raising=False)
    monkeypatch.setattr(cores, "_QUOTA", tmp_path / "cpu.max")
    if quota:
        (tmp_path / "cpu.max").write_text(quota)

    assert cores.default_jobs() == jobs
