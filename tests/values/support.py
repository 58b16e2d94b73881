"""Reading and judging a whole run, as the archive does save by save."""

from ckptflow.scan.inspection import inspect
from ckptflow.values.judging import judge
from ckptflow.values.reading import read_values
from tests.formats.support import runs_in


def judged(folder):
    """The values and the judgement of each save, by name."""
    results = {}
    for run in runs_in(folder):
        saves = [inspect(run, save) for save in run.saves]
        last_good, earlier = None, []
        for save in sorted(saves, key=lambda save: (save.step is None, save.step, save.name)):
            values = read_values(run.source, str(run.root), save)
            judgement = judge(values, save.step, last_good, earlier[-3:])
            last_good = values if judgement.health == "good" else last_good
            earlier.append((save.step, values))
            results[save.name] = values, judgement
    return results
