"""Tries what a pass will need, and says what works, what is missing and the remedy."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from ckptflow.errors import CkptflowError, StoreError, UsageError, collecting
from ckptflow.pipeline.prune import refuse_same_disk
from ckptflow.runs.search import search
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from ckptflow.settings import Policy, Settings
from ckptflow.sources.uris import is_uri
from ckptflow.stores.base import Store
from ckptflow.stores.diagnosis import Check
from ckptflow.stores.folder.store import FolderStore
from ckptflow.stores.mounts import mount_of
from ckptflow.text import count
from ckptflow.workdir.pruning import can_delete_in

Trial = Callable[[], Iterable[Check]]


def examine(
    workspace: Workspace, sources: Sequence[str], prefect: Trial, *, post: bool
) -> Iterator[tuple[str, str | None, list[Check]]]:
    """Each subject, its location and its checks, as they are done."""
    settings, archive, catalog = workspace.settings, workspace.archive, workspace.catalog
    if post and not settings.webhook:
        raise UsageError("--test-webhook needs a webhook in the config, or CKPTFLOW_WEBHOOK.")
    yield "archive", archive.uri(), _tried("access", partial(_archive, workspace))
    if not catalog.uri().startswith(f"{archive.uri()}/"):
        yield "catalog", catalog.uri(), _tried("access", partial(_catalog, catalog))
    for source in sources or settings.sources:
        table = settings.sources.get(source)
        yield (
            "source",
            table.path if table else source,
            _tried("runs", partial(_source, workspace, source)),
        )
    yield "prefect", None, _tried("api", prefect)
    yield "webhook", None, [_webhook(settings, post)]


def _tried(name: str, trial: Trial) -> list[Check]:
    checks: list[Check] = []
    errors: list[CkptflowError] = []
    with collecting(errors, name):
        for check in trial():
            checks.append(check)
    return checks + [Check(name, "error", str(error)) for error in errors]


def _store(store: Store, storage_class: str | None = None) -> Iterator[Check]:
    if isinstance(store, FolderStore):
        from ckptflow.stores.folder import diagnosis

        return diagnosis.diagnose(store)
    from ckptflow.stores.buckets.diagnosis import diagnose
    from ckptflow.stores.buckets.store import BucketStore

    assert isinstance(store, BucketStore)
    return diagnose(store, storage_class)


def _archive(workspace: Workspace) -> Iterator[Check]:
    settings, archive = workspace.settings, workspace.archive
    yield from _store(archive, settings.storage_class)
    runs = count(len(workspace.registry().runs), "run")
    try:
        workspace.require_folders()
    except StoreError as absence:
        yield Check("contents", "warning", f"`exec`, `watch` and `resume` would exit 3. {absence}")
    else:
        yield Check("contents", "ok", f"{runs}.")
    if archive.traits.doubt() and _deletes(settings):
        yield Check("retention", "error", "The configured rules cannot be applied; see above.")


def _catalog(catalog: Store) -> Iterator[Check]:
    return (check for check in _store(catalog) if check.name in ("permissions", "lifecycle"))


def _deletes(settings: Settings) -> bool:
    policies: list[Policy | None] = [settings.prune, settings.expire]
    policies += [p for source in settings.sources.values() for p in (source.prune, source.expire)]
    return any(policy and policy.has_rules for policy in policies)


def _source(workspace: Workspace, source: str) -> Iterator[Check]:
    for found in search([source], workspace.settings):
        if found.error:
            raise found.error
        saves = count(sum(len(folder.scan.checkpoints) for folder in found.folders), "checkpoint")
        mount = None if is_uri(found.path) else mount_of(Path(found.folders[0].scan.root))
        where = f", on {mount.kind}" if mount else ""
        yield Check("runs", "ok", f"{count(len(found.folders), 'run')} with {saves}{where}.")
        for folder in found.folders:
            if (policy := folder.settings.prune) and policy.has_rules:
                errors: list[CkptflowError] = []
                with collecting(errors, source):
                    refuse_same_disk(Run.of(workspace, source, folder), policy)
                if not (is_uri(root := folder.scan.root) or can_delete_in(root)):
                    errors.append(CkptflowError(f"{root} cannot be written. Check its owner."))
                if errors:
                    yield Check("prune", "error", str(errors[0]))
                    break


def _webhook(settings: Settings, post: bool) -> Check:
    if (url := settings.webhook) is None:
        return Check("delivery", "ok", "None is configured, so no alerts are sent.")
    if not post:
        test = settings.commands.hint("doctor", test_webhook=True)
        return Check("delivery", "unknown", f"Nothing was sent. {test} posts a message.")
    from ckptflow.notify.services import service_at
    from ckptflow.notify.webhook import post as send

    try:
        send(url, "This is a test from ckptflow doctor.")
    except CkptflowError as error:
        return Check("delivery", "warning", f"{error} Check its URL.")
    took = "It took a test message from this machine"
    if name := service_at(url).name:  # Teams answers before it has tried to post
        return Check("delivery", "ok", f"{took}. See that it has arrived in {name}.")
    relay = "If it leads to Teams, Discord or Slack, end its URL in #teams, #discord or #slack."
    return Check("delivery", "ok", f"{took}, as plain JSON. {relay}")
