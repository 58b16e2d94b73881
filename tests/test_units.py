"""What decides on deleting has one reading, in a flag, a config or a variable."""

from pathlib import Path

import pytest

from ckptflow.config.loading import load_settings
from ckptflow.text import parse_duration, parse_period, parse_size, parse_whole
from tests.support import ckptflow

DAY = 86400


@pytest.mark.parametrize(
    ("parse", "texts", "value"),
    [
        (parse_whole, ["10k", "10K", "10,000", "10 000", "10_000", "1e4", "0.01M", 10000], 10000),
        (parse_whole, ["1.5k", "1,5k", "1,500"], 1500),
        (parse_period, ["1 day", "1D", "24h", "24 Hours", "23H60M", "1,440 min", "1440m"], DAY),
        (parse_period, ["1.5d", "1,5 days", "1 day, 12 hours"], 1.5 * DAY),
        (parse_period, ["3mo", "3 months"], 93 * DAY),
        (parse_period, ["0", 0, "0s"], 0),
        (parse_size, ["500 gb", "500GB", "500g", "0.5 TB", "0,5tb", "500,000 MB"], 500e9),
        (parse_size, ["1 kib", "1024B", "1024 bytes"], 1024),
        (parse_duration, ["600", 600, "10M", "10 minutes"], 600),
    ],
)
def test_spellings_with_one_reading(parse, texts, value):
    assert [parse(text) for text in texts] == [value] * len(texts)


@pytest.mark.parametrize(
    ("flag", "text", "cause"),
    [
        ("--keep-within", "30", "needs a unit"),
        ("--keep-within", "3M", "months or minutes"),
        ("--keep-within", "1y 3 M", "months or minutes"),
        ("--keep-within", "1y6m", "months or minutes"),
        ("--keep-within", "6m15d", "months or minutes"),
        ("--keep-within", "1.000h", "may mean 1 or 1000"),
        ("--max-size", "500", "needs a unit"),
        ("--min-free", "1,000", "needs a unit"),
        ("--max-size", "1.500GB", "may mean 1.5 or 1500"),
        ("--keep-every", "1.000", "not a whole number"),
        ("--keep-every", "1.000k", "not a whole number"),
        ("--keep-last", "2.9", "not a whole number"),
        ("--keep-last", "2,9", "not a whole number"),
        ("--min-keep", "true", "not a whole number"),
    ],
)
def test_what_has_two_readings_is_refused(flag, text, cause, monkeypatch):
    key = flag.removeprefix("--").replace("-", "_")
    assert cause in ckptflow("prune", ".", flag, text, status=2).err
    is_toml = text.replace(".", "").isdigit() or text == "true"
    Path("ckptflow.toml").write_text(f"prune.{key} = {text if is_toml else repr(text)}")
    assert cause in ckptflow("prune", ".", status=2).err
    Path("ckptflow.toml").unlink()
    monkeypatch.setenv(f"CKPTFLOW_PRUNE__{key.upper()}", text)
    assert cause in ckptflow("prune", ".", status=2).err


def test_the_other_flags_that_delete_or_choose():
    assert "needs a unit" in ckptflow("expire", "exp", "--grace", 3, status=2).err
    for words in (("slim", "--keep-full"), ("reject", "--from-step"), ("rollback", "--step")):
        assert "whole number" in ckptflow(words[0], "exp", words[1], "2.9", status=2).err


def test_a_config_takes_the_same_spellings():
    Path("ckptflow.toml").write_text('expire = { keep_every = "10k", keep_within = "2 weeks" }')
    policy = load_settings().expire
    assert (policy.keep_every, policy.keep_within) == (10000, 14 * DAY)
