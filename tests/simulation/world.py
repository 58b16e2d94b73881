"""One world's disks, archive and trainers. Every command goes through `execute` and is judged."""

import random
import time
from collections import Counter

from tests.simulation import product
from tests.simulation.check_keeping import check_keeping
from tests.simulation.check_storage import check_storage
from tests.simulation.disks import Disks, Folder
from tests.simulation.steps import Step, View
from tests.simulation.truth import Job, Truth

RUN = "exp"
DAY = 86400


class Stop(Exception):
    """The first violation ends a world, unless it is to go on."""


class World:
    def __init__(self, seed, root, archive, layout, named, keep_going=False, ignore=()):
        self.rng = random.Random(seed)
        self.root, self.archive, self.layout = root, archive, layout
        self.named = named  # hosts with a disk each and --name, or one disk and no name
        self.keep_going, self.ignore = keep_going, ignore
        self.disks, self.truth = Disks(root, shared=not named), Truth()
        self.clock = int(time.time()) - 2 * DAY
        self.grace = self.rng.choice(["1ms", "1h"])
        self.jobs = 0
        self.folders = [Folder("a", RUN, self.new_job())]
        self.current = self.folders[0]
        self.contents = archive.read()
        self.interruption = None  # for the next command: a Trap, and what others do meanwhile
        self.paused = None
        self.story, self.violations = [], []
        self.faults, self.counts = Counter(), Counter()

    def new_job(self, family=None):
        self.jobs += 1
        return Job(self.jobs, family or self.jobs)

    def tell(self, text):
        self.story.append(text.replace(f"{self.root}/", ""))

    def fault(self, kind, text):
        self.faults[kind] += 1
        self.tell(f"{kind.upper()}: {text}")

    def report(self, violations):
        found = [each for each in violations if each.rule.split()[1] not in self.ignore]
        for violation in found:
            self.tell(f"!!! promise {violation.rule}: {violation.text}")
        self.violations += found
        if found and not self.keep_going:
            raise Stop

    def on_disk(self, folder):
        return self.truth.whole(self.disks.read(folder).files)

    def stored(self):
        return self.truth.whole(*self.contents.versions.values())

    def runs_of(self, job):
        """The names under which the archive holds a job's saves, the newest save's first."""
        held = [
            (-save.serial, key.run)
            for key, files in self.contents.versions.items()
            for save in self.truth.touched(files)
            if save.job is job
        ]
        return list(dict.fromkeys(run for _, run in sorted(held)))

    def execute(self, call):
        """Returns the Step; for a paused command, that of its second half."""
        interruption, self.interruption = self.interruption, None
        words = [*map(str, call.words), "--archive", self.archive.location]
        environment = self._environment(call)
        self.counts["commands"] += 1
        if not interruption:
            return self._watch(call, lambda: product.run(words, environment))
        trap, meanwhile = interruption
        self.disks.go_to(call.host)
        child = None

        def start():
            nonlocal child
            child = product.Child(words, environment, trap, self.root / "child.json")
            return child.wait()

        try:
            step = self._watch(call, start)
            if step.result.status == "killed":
                self.fault("kill", str(trap))
            if step.result.status != "paused":
                return step
            self.archive.take_locks_away()
            self.fault("lost_lease" if child.holds_a_lock else "pause", str(trap))
            self.paused, first_half = call, self._in_sight(call, step.before)
            meanwhile()
            self.paused = None
            return self._watch(call, child.go_on, first_half)
        finally:
            if child:
                child.close()

    def _environment(self, call):
        settings = {"HOST": call.host, "JOBS": 1, "LOCK_TIMEOUT": "2s", "ALLOW_SAME_DISK": "true"}
        if call.as_policy:
            stage, rules = ("PRUNE", call.prunes) if call.prunes else ("EXPIRE", call.expires)
            settings |= {f"{stage}__{key.upper()}": v for key, v in rules.settings().items()}
        return {f"CKPTFLOW_{key}": str(value) for key, value in settings.items()}

    def _look(self):
        visible = [folder for folder in self.folders if self.disks.sees(folder.host)]
        return View({folder: self.disks.read(folder) for folder in visible}, self.contents)

    def _in_sight(self, call, view):
        folders = [call.folder] if call.folder else view.disks
        listings = [view.disks[folder] for folder in folders]
        return self.truth.touched(
            *(f for each in listings for f in (each.files, *each.set_aside()))
        )

    def _watch(self, call, action, first_half=None):
        truth = self.truth
        self.disks.go_to(call.host)
        before = self._look()
        if call.folder:
            self._weigh_evidence(call.folder, before)
        number = truth.next_command({*self._in_sight(call, before), *(first_half or ())})
        result = action()
        self.contents = self.archive.read()
        step = Step(call, before, self._look(), result, first_half)
        if not step.undisturbed:
            truth.unfinished.add(number)
        self._tell_step(step)
        violations = [*check_storage(truth, step), *check_keeping(truth, step)]
        truth.note_archive(self.contents.versions)
        if call.expires:
            truth.expiry_unfinished = bool(self.paused) or not step.undisturbed
        self.report(violations)
        return step

    def _weigh_evidence(self, folder, view):
        """A folder that was moved or forgotten is known only by a save that it shares."""
        files = view.disks[folder].files
        shares = any(s.job is folder.job and s.is_in(files) for s in self.stored())
        archived = any(s.job is folder.job and s.arrived for s in self.truth.saves)
        if files and archived and not (folder.known or shares):
            folder.job.lost_trace = True

    def _tell_step(self, step):
        call, result = step.call, step.result
        line = " ".join(map(str, call.words))
        if call.as_policy:
            rules = " ".join(map(str, (call.prunes or call.expires).flags()))
            line += f"  (policy: {'prune' if call.prunes else 'expire'} {rules})"
        self.tell(f"{call.host}$ {line}{'  (goes on)' * step.late}  -> {result.status}")
        out = result.out if call.command in ("resume", "latest", "restore", "pin") else ""
        for text in filter(None, (out + result.err).splitlines()):
            self.tell(f"    | {text}")
        before, after = step.before.archive.versions, step.after.archive.versions
        for word, one, other in (("stored", after, before), ("expired", before, after)):
            if keys := sorted(one.keys() - other.keys()):
                self.counts[f"versions {word}"] += len(keys)
                self.tell(f"    {word} " + ", ".join(self._label(key, one[key]) for key in keys))
        if call.folder:
            before, after = (self.truth.whole(step.files(v)) for v in (step.before, step.after))
            for word, one, other in (("fetched", after, before), ("taken", before, after)):
                if saves := [f"#{save.serial}" for save in one if save not in other]:
                    self.counts[f"saves {word}"] += len(saves)
                    self.tell(f"    {word} {' '.join(saves)}")

    def _label(self, key, files):
        return f"{key} {'+'.join(f'#{save.serial}' for save in self.truth.touched(files))}"
