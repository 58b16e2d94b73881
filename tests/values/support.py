"""Reading and judging a whole run, as the archive does save by save."""

from ckptflow.scan.inspection import inspect
from ckptflow.values.judging import judge
from ckptflow.values.reading import begin_reading, read_values
from tests.formats.support import run_in, runs_in


def judged(folder):
    """The values and the judgement of each save, by name."""
    results = {}
    for run in runs_in(folder):
        saves = [inspect(run, save) for save in run.checkpoints]
        last_good, earlier = None, []
        for save in sorted(saves, key=lambda save: (save.step is None, save.step, save.name)):
            values = read_values(run.source, str(run.root), save)
            judgement = judge(values, save.step, last_good, earlier[-3:])
            last_good = values if judgement.health == "good" else last_good
            earlier.append((save.step, values))
            results[save.name] = values, judgement
    return results


def only_save(folder):
    run = run_in(folder)
    [save] = run.checkpoints
    return run.source, str(run.root), save


def values_in(folder):
    return read_values(*only_save(folder))


def tensors_in(folder):
    """Each tensor's elements, NaNs, infinities and sum of squares, its pieces added up."""
    found = {}
    tallies = begin_reading(*only_save(folder)).tallies()
    for _, tally in tallies:
        for tensor, sums, *_ in tally.tensors:
            numbers = (tensor.span.elements, sums.nan, sums.inf, sums.squares)
            before = found.get(tensor.name, [0] * 4)
            found[tensor.name] = [a + b for a, b in zip(before, numbers, strict=True)]
    return found
