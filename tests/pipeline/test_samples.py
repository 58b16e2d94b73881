"""The two real text samples, and the public state files."""

import json

import pytest

from tests.support import EXAMPLES, ckptflow


def test_the_state_file_sample(archive):
    result = archive.run(EXAMPLES / "tf-state.txt")

    rows = archive.table("checkpoints")
    assert len(rows) == len(result["checkpoints"]) == 217
    assert {(row["run"], row["status"], row["rank"]) for row in rows} == {("tf-state", "listed", 4)}
    assert [sum(row["attempt"] == n for row in rows) for n in (1, 2)] == [183, 34]
    assert [row["step"] for row in rows if row["is_latest"]] == [17000]
    findings = archive.table("findings")
    assert sorted((f["kind"], f["step"]) for f in findings) == [
        ("cadence_change", 1000),
        ("off_cadence", 252450),
        ("step_reset", 500),
        ("timestamp_gap", 10000),
        ("timestamp_gap", 190000),
        ("timestamp_gap", 274000),
    ]
    lost = {f["step"]: f["lost_seconds"] for f in findings if f["lost_seconds"]}
    assert lost == pytest.approx({190000: 80418, 274000: 3101, 10000: 949}, abs=2)
    assert "568 s to 1,738 s" in archive.table("findings", kind="cadence_change")[0]["message"]
    [key] = archive.keys("tf-state.txt")
    assert archive.store.get(key) == (EXAMPLES / "tf-state.txt").read_bytes()


def test_the_listing_sample():
    result = ckptflow("check", EXAMPLES / "lfs-listing.txt", "--json").json

    rows = {r["name"]: (r["step"], r["file_count"], r["world_size"]) for r in result["checkpoints"]}
    assert rows == {"checkpoint-5000": (5000, 21, 8), ".": (None, 4, None)}
    assert result["findings"] == []


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("zero_pp_rank_3_", "rank_3"),
        ("zero_pp_rank_7_", "rank_7"),
        ("5000/pytorch_model-00002", "00002-of-00002"),
    ],
)
def test_a_hole_in_the_listing_is_named(tmp_path, line, named):
    lines = (EXAMPLES / "lfs-listing.txt").read_text().splitlines()
    (tmp_path / "listing.txt").write_text("\n".join(each for each in lines if line not in each))

    result = ckptflow("check", "listing.txt", "--json", status=1).json

    [finding] = result["findings"]
    assert finding["kind"] == "missing_file"
    assert named in finding["message"]
    assert {row["name"]: row["status"] for row in result["checkpoints"]} == {
        "checkpoint-5000": "broken",
        ".": "listed",
    }


def test_public_state_files_have_their_latest_and_only_real_gaps(corpus):
    cases = corpus / "tf-state"
    result = ckptflow("check", cases, "--json", "--fail-on", "never").json

    gaps = [f["run"] for f in result["findings"] if f["kind"] == "timestamp_gap"]
    assert gaps == ["tf-state/long-weekend-pause", "tf-state/object-detection-v2-overnight-pause"]
    for case in cases.iterdir():
        expected, run = json.loads((case / "expected.json").read_text()), f"tf-state/{case.name}"
        kinds = [f["kind"] for f in result["findings"] if f["run"] == run]
        latest = [r["name"] for r in result["checkpoints"] if r["run"] == run and r["is_latest"]]
        if "error" in expected:
            assert "bad_state_file" in kinds, case.name
            continue
        name = expected["latest"].replace("\\", "/").rpartition("/")[2]
        assert latest == ([name] if name else []), case.name
        assert kinds.count("step_reset") == len(expected["computed"]["step_decreases"]), case.name
