"""docs/launching.md says what the gauntlet runs and finds. This needs no framework."""

from ckptflow.cli.main import build_app
from tests.trainers.gauntlet import FAULTS, TRAINERS, table, words_of


def test_each_line_belongs_to_a_trainer_of_the_gauntlet():
    assert list(table("The line to use")) == [trainer.title for trainer in TRAINERS.values()]


def test_every_line_parses():
    for row in (table("The line to use") | table("Lines read from source")).values():
        build_app().parse_args(words_of(row), exit_on_error=False, print_error=False)


def test_the_results_are_the_gauntlets():
    assert table("The gauntlet") == {
        each.title: {title: "pass / pass" if each.meets(f) else "" for f, title in FAULTS.items()}
        for each in TRAINERS.values()
    }
