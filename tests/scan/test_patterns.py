import pytest

from ckptflow.scan.patterns import compile_pattern


def test_a_pattern_matches_whole_names():
    pattern = compile_pattern("snap[{rank}]_*_{step:06d}.bin")
    parsed = pattern.parse("snap[3]_0.25_000120.bin")
    assert (parsed.step, parsed.rank, parsed.family) == (120, 3, pattern.text)
    assert parsed.series != pattern.parse("snap[4]_0.25_000120.bin").series
    assert pattern.parse("snap[3]_0.25_000120.bin.bak") is None


@pytest.mark.parametrize(
    "text", ["", "*", "a/{step}", "{stpe}", "{step", "{step}_{step}", "{step}{rank}", "*a*a*a*a*"]
)
def test_a_bad_pattern_is_refused(text):
    with pytest.raises(ValueError, match="pattern"):
        compile_pattern(text)
