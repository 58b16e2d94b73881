"""A slip in a run's name is told from the next name of a sweep."""

from ckptflow.rules.typos import likely_meant

SLIPS = [
    *("epx1 exp1", "Exp_1 exp1", "exp01 exp1", "basline baseline", "baselin baseline"),
    *("lama-7b llama-7b", "pretrein-2 pretrain-2", "exp1 runs/exp1", "out out"),
]
ON_PURPOSE = [
    *("exp2 exp1", "exp10 exp1", "exp exp1", "lr0.01 lr0.1", "s1-10 s11-0", "run-a run-b"),
    *("exp1b exp1", "modelA modelB", "adamw adam", "gelu relu", "mqa mha", "b/seed1 a/seed1"),
    *("baseline-long baseline", "encoder decoder", "7 8"),
]


def test_only_a_likely_slip_is_named():
    for pair in SLIPS + ON_PURPOSE:
        name, known = pair.split()
        assert likely_meant(name, [known, "unrelated"]) == [known] * (pair in SLIPS), pair
