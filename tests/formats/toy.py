"""A format in one module: `*.toy` folders of a brain and its habits, and a file called NEWEST."""

from ckptflow.formats.base import Evidence, Format, PointerRule, Verdict
from ckptflow.formats.common.damage import missing
from ckptflow.model.checkpoints import Pointer


def inspect(reader, save):
    step = reader.read("brain", lambda file, size: int(file.read()))
    return save._replace(step=step, step_kind="step")


def check_layout(layout):
    return Verdict([] if "habits" in layout.paths else [missing(["habits"], "it is written last")])


def claim(draft):
    if target := draft.take_pointer_file("NEWEST"):
        draft.pointers.append(Pointer("NEWEST", target))


FORMAT = Format(
    "toy",
    inspect,
    lambda folder: Evidence.CERTAIN if folder.name.endswith(".toy") else Evidence.NONE,
    check_layout,
    claim,
    role_of=lambda path: "weights" if path == "brain" else "state",
    pointer=PointerRule("NEWEST", lambda save, beside: save.name.encode()),
    weights_only=lambda save: tuple(file for file in save.files if file.role == "weights"),
)
