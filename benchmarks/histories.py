"""What a long history costs in memory, and what an idle pass costs in requests."""

import contextlib
import itertools
import os
import subprocess
from urllib.parse import urlsplit

from benchmarks.bench import Bench, remove
from benchmarks.measuring import Entrant, once, race
from ckptflow.deployments.local_server import local_server
from ckptflow.stores.locations import open_store
from tests.idle_runs import make_runs
from tests.long_history import FIRST_STEP, add_expired, save
from tests.proxy import Proxy
from tests.support import Trainer

_FILES = 1000


def long_history(bench: Bench) -> None:
    with bench.minio():
        for where, root in (("a folder", bench.scratch / "long"), ("MinIO", "s3://bench/long")):
            for saves in (bench.scaled(100), bench.scaled(1000)):
                _after_expiries(bench, f"{root}/{saves}", saves, where)
    remove(bench.scratch / "long")


def _after_expiries(bench: Bench, archive: str, saves: int, where: str) -> None:
    trainer, steps = Trainer(bench.scratch / "exp"), itertools.count(FIRST_STEP)
    arguments = f"{trainer.folder} --archive {archive}"

    def save_again() -> None:
        save(trainer, next(steps), _FILES)
        trainer.remove(*trainer.steps[:-1])

    save_again()
    once(f"ckptflow archive {arguments}")
    add_expired(open_store(archive), trainer.folder, saves)
    title = f"After {saves:,} expired saves of {_FILES:,} files, in {where}"
    entrants = {
        "archive, one new save": Entrant(f"ckptflow archive {arguments}", save_again),
        "resume, into an empty folder": Entrant(
            f"ckptflow resume {arguments} --name exp", lambda: remove(trainer.folder)
        ),
    }
    # Once only: `resume` catalogs what it finds.
    race(f"{title}, not cataloged", entrants, 1)
    once(f"ckptflow run --direct {arguments}")
    race(f"{title}, cataloged", entrants, bench.repeats)
    remove(trainer.folder)


def idle_requests(bench: Bench) -> None:
    print(
        f"\nRequests when nothing is new, and how many write\n  {'':30}{'runs':>6}{'all':>6} write"
    )
    with bench.minio(), local_server(with_password=False) as prefect:
        prefect.proceed()
        prefect.wait_until_up()
        with Proxy(urlsplit(os.environ["AWS_ENDPOINT_URL"]).port) as proxy:
            os.environ.update(AWS_ENDPOINT_URL=proxy.endpoint, PREFECT_API_URL=prefect.api_url)
            for runs in (1, 20):
                (folder := bench.scratch / f"idle-{runs}").mkdir()
                with contextlib.chdir(folder):
                    tree = make_runs(folder, f"s3://bench/idle-{runs}", runs)
                    _count(proxy, "run")  # it tells Prefect of the saves
                    for command in (("run",), ("run", "--direct"), ("archive", str(tree))):
                        asked, writes = _count(proxy, *command)
                        name = " ".join(word for word in command if word != str(tree))
                        print(f"  {name:30}{runs:6}{asked:6}{writes:6}", flush=True)
                remove(folder)


def _count(proxy: Proxy, *arguments: str) -> tuple[int, int]:
    proxy.requests.clear()
    done = subprocess.run(["ckptflow", *arguments], capture_output=True, text=True, check=False)
    # The lagging rank and the broken save are errors to `archive`, and findings to a pass.
    if done.returncode not in ((3,) if arguments[0] == "archive" else (0, 1)):
        raise SystemExit(f"ckptflow {arguments[0]} failed:\n{done.stderr}")
    return len(proxy.requests), sum(r.method not in ("GET", "HEAD") for r in proxy.requests)
