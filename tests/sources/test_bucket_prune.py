"""Promise 5 in a bucket."""

import pytest

from ckptflow.pipeline import prune
from ckptflow.sources.requests import Requests
from tests.shortcuts import sample
from tests.support import contents, flip_a_byte, names

RULES = ("--keep-last", 1, "--min-keep", 1)
MARKS = {"torch-dcp": ".metadata", "tf-manager": ".index", "orbax": "METADATA"}
OLD = "exp/checkpoint-10"


class Killed(BaseException):
    pass


@pytest.fixture
def uri(save, folder_archive):
    folder_archive("archive", uri := save(10, 20))
    return uri


@pytest.fixture
def kill(folder_archive, monkeypatch):
    """Prune, and die after so many writes to the bucket."""

    def kill(uri, writes, rules=RULES):
        turns = iter(range(writes))

        def mortal(real):
            def call(*arguments):
                if next(turns, None) is None:
                    raise Killed
                real(*arguments)

            return call

        with monkeypatch.context() as patch, pytest.raises(Killed):
            for name in ("put", "delete"):
                patch.setattr(Requests, name, mortal(getattr(Requests, name)))
            folder_archive.prune(uri, *rules)

    return kill


def test_the_mark_of_a_whole_save_goes_first(uri, bucket, proxy, folder_archive, trainer):
    for key in (f"{OLD}/", f"{OLD}.log", f"{OLD}0.log"):
        bucket.put(key, b"")
    folder_archive("prune", uri, *RULES)
    assert not proxy.seen("DELETE") + proxy.seen("PUT")

    folder_archive("prune", uri, *RULES, "--apply", "--allow-same-disk")  # it may lie in memory

    assert proxy.seen("DELETE")[0].target.endswith(f"{OLD}/trainer_state.json")
    assert bucket.tops("exp") == ["checkpoint-10.log", "checkpoint-100.log", "checkpoint-20"]
    assert folder_archive.names(on_disk=False) == names(10)
    folder_archive("restore", "exp", "--all", "--copy", "--to", "back")
    assert contents("back", "checkpoint-10") == contents(trainer.folder, "checkpoint-10")


@pytest.mark.parametrize("when", sample(["before", "planned", "compared"], "planned", "compared"))
@pytest.mark.parametrize("change", sample(["replaced", "added"], "replaced"))
def test_a_save_that_is_not_what_was_archived_stays(
    when, change, uri, bucket, folder_archive, monkeypatch
):
    key = f"{OLD}/model.safetensors" if change == "replaced" else f"{OLD}/notes/a.txt"
    data = flip_a_byte(bucket.get(f"{OLD}/model.safetensors"))
    expected = bucket.contents("exp") | {key.removeprefix("exp/"): data}
    if when == "before":
        bucket.put(key, data)
    else:
        hook = "_confirmed_manifest" if when == "planned" else "_take_last_look"
        real = getattr(prune, hook)
        monkeypatch.setattr(prune, hook, lambda *given: (bucket.put(key, data), real(*given))[1])

    folder_archive.prune(uri, *RULES, status=0 if when == "before" else 3)

    assert bucket.contents("exp") == expected


def test_an_object_replaced_amid_the_deletions_stays(uri, bucket, folder_archive, monkeypatch):
    real = Requests.delete

    def delete(self, seen):
        if seen.key.endswith("trainer_state.json"):
            bucket.put(f"{OLD}/model.safetensors", b"new")
        real(self, seen)

    monkeypatch.setattr(Requests, "delete", delete)

    assert "saved again" in folder_archive.prune(uri, *RULES, status=3).err
    assert bucket.get(f"{OLD}/model.safetensors") == b"new" and bucket.tops("exp") == names(10, 20)


def _lose_the_copy(archive):
    archive.store.delete(k for k in archive.keys("checkpoint-10/model.safetensors"))


def test_a_save_whose_copy_is_damaged_stays(uri, bucket, folder_archive):
    before = bucket.contents("exp")
    _lose_the_copy(folder_archive)

    assert "was not pruned" in folder_archive.prune(uri, *RULES, status=3).err
    assert bucket.contents("exp") == before


def test_where_deleting_is_denied_the_save_stays_in_sight(uri, proxy, folder_archive):
    proxy.inject("forbidden", times=None, method="DELETE")

    assert "delete it was denied" in folder_archive.prune(uri, *RULES, status=3).err
    folder_archive.run(uri)
    assert folder_archive.names(on_disk=True, status="complete") == names(10, 20)


@pytest.mark.parametrize("writes", sample(range(6), 2))
def test_a_killed_prune_is_finished_by_the_next(writes, uri, kill, bucket, folder_archive):
    kill(uri, writes)

    seen = folder_archive("check", uri, "--settle", "0s", "--json").json
    assert {row["status"] for row in seen["checkpoints"]} == {"complete"}
    folder_archive.prune(uri, *RULES)
    assert bucket.tops("exp") == names(20)
    assert folder_archive.stored_names() == names(10, 20) and folder_archive.open_findings() == []
    assert len(folder_archive.table("events", action="pruned")) == 1


@pytest.mark.parametrize("since", sample(["lost", "saved again"], "lost"))
def test_what_a_killed_prune_left_stays_if_it_is_needed(since, uri, kill, bucket, folder_archive):
    mark = bucket.get(f"{OLD}/trainer_state.json")
    kill(uri, 2)
    if since == "lost":
        _lose_the_copy(folder_archive)
    else:
        bucket.put(f"{OLD}/trainer_state.json", mark + b" ")
    before = bucket.contents(OLD)

    folder_archive("archive", uri)

    assert bucket.contents(OLD) == before and bucket.tops("exp") == names(10, 20)


def test_a_finished_run_that_was_resumed_stays(uri, bucket, folder_archive):
    folder_archive("finish", "exp")
    folder_archive("resume", uri)

    folder_archive.prune(uri, "--finished")

    assert bucket.tops("exp") == names(10, 20)


@pytest.mark.slow
def test_a_finished_run_goes_altogether_even_if_killed(uri, kill, bucket, folder_archive):
    folder_archive.run(uri)
    folder_archive("finish", "exp")
    kill(uri, 8, ["--finished"])

    folder_archive.prune(uri, "--finished", status=None)

    assert bucket.keys("exp") == []
    assert folder_archive("restore", "exp", "--to", "back").path.name == "checkpoint-20"


@pytest.mark.parametrize("name", sample(MARKS, "torch-dcp"))
def test_real_runs_lose_their_marks_first(name, real_run, bucket, proxy, folder_archive):
    folder = real_run(name)
    uri = bucket.upload(folder, "exp")
    latest = folder_archive("latest", uri).out
    folder_archive("archive", uri, "--settle", "0s")

    folder_archive.prune(uri, *RULES, "--settle", "0s")

    assert proxy.seen("DELETE")[0].target.endswith(MARKS[name])
    assert folder_archive("resume", uri).out == latest
    folder_archive("restore", "exp", "--all", "--copy", "--to", "back")
    assert contents("back").keys() | bucket.contents("exp").keys() == contents(folder).keys()


def test_a_name_with_brackets_is_no_pattern_for_its_sibling(bucket, trainer, folder_archive):
    own, _ = (bucket.upload(trainer.save(10, 20).folder, f"s/{n}") for n in ("exp[1]", "exp1"))
    folder_archive("archive", f"{bucket.uri}/s")

    assert "exp1" not in folder_archive.prune(own, *RULES).err

    assert (bucket.tops("s/exp[1]"), bucket.tops("s/exp1")) == (names(20), names(10, 20))


def test_a_note_that_cannot_be_read_is_no_empty_run(uri, kill, proxy, folder_archive):
    kill(uri, 2)
    proxy.inject("forbidden", times=None, method="GET", match="ckptflow-pruned")

    for command in (["latest"], ["resume", "--fresh"]):
        assert "ckptflow-pruned" in folder_archive(*command, uri, status=3).err
