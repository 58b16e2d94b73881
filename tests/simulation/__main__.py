"""Plays worlds until enough faults have happened, or replays some. Exit 1 on a violation."""

import argparse
import contextlib
import functools
import gc
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor

from tests.minio import Server, find_minio, running_minio
from tests.simulation import mishaps, product
from tests.simulation.archives import BUCKET
from tests.simulation.playing import Options, is_on_s3, play, scratch_space


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    add = parser.add_argument
    add("--faults", type=int, default=10_000, help="stop after this many")
    add("--first", type=int, default=0, help="the seed to start at")
    add("--seed", type=int, nargs="+", help="play only these, and print their stories")
    add("--steps", type=int, default=Options().steps, help="in each world")
    add("--workers", type=int, default=min(os.cpu_count(), 8))
    add("--only", nargs="+", default=(), choices=mishaps.ALL, metavar="KIND", help="of mishap")
    add("--ignore", nargs="+", default=(), metavar="RULE", help="such as: silent")
    add("--keep-going", action="store_true", help="play on in a world after a violation")
    add("--compress", action="store_true", help="with saves that share compressed tensors")
    add("--stories", type=int, default=3, help="how many failing seeds to print in full")
    add("--code", metavar="FOLDER", help="another checkout of ckptflow, to try in this one's place")
    return parser.parse_args()


def isolate():
    """No setting or credential of the user's reaches a command."""
    for name in [name for name in os.environ if name.startswith(("CKPTFLOW_", "AWS_"))]:
        del os.environ[name]
    os.environ.update(
        Server(9).environment,
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        DO_NOT_TRACK="1",
        GX_ANALYTICS_ENABLED="false",
    )


@contextlib.contextmanager
def minio(seeds):
    if seeds and not any(map(is_on_s3, seeds)):
        yield None
    elif not find_minio():
        print("No MinIO (make tools), so every archive is a folder.")
        yield None
    else:
        with (
            tempfile.TemporaryDirectory(prefix="minio-", dir=scratch_space()) as folder,
            running_minio(folder) as server,
        ):
            server.client().create_bucket(Bucket=BUCKET)
            yield server


def outcomes(seeds, options, workers):
    """In the order of the seeds, so that the totals do not depend on the number of workers."""
    one = functools.partial(play, options=options)
    if workers == 1:
        yield from map(one, seeds)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
    try:
        pending = deque()
        for seed in seeds:
            pending.append(pool.submit(one, seed))
            if len(pending) > 8 * workers:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)
    finally:
        pool.shutdown(cancel_futures=True)


def print_summary(seeds, faults, counts, broken, seconds):
    print(f"\nSeeds {seeds[0]} to {seeds[-1]}: {len(seeds):,} worlds in {seconds:.0f} s")
    for name, number in sorted(counts.items()):
        print(f"{number:9,}  {name}")
    print(f"\n{faults.total():,} faults")
    for kind, number in faults.most_common():
        print(f"{number:9,}  {kind}")
    print(f"\n{sum(map(len, broken.values())):,} violations")
    for rule, at in sorted(broken.items()):
        first = " ".join(map(str, list(dict.fromkeys(at))[:8]))
        print(f"{len(at):9,}  promise {rule}; seeds {first}")
    if broken:
        print("\nTo replay one, give the same options and --seed N.")


def main():
    arguments = parse_arguments()
    isolate()
    if arguments.code:
        product.use_code_in(os.path.abspath(arguments.code))
    print(f"Trying the code in {product.load()}", flush=True)
    gc.set_threshold(100_000)
    gc.freeze()  # or every forked child would copy all that was imported
    seeds, faults, counts, broken = [], Counter(), Counter(), {}
    stories, began = arguments.stories, time.monotonic()
    with minio(arguments.seed) as server:
        options = Options(
            arguments.steps,
            arguments.only,
            arguments.ignore,
            arguments.keep_going,
            arguments.compress,
            server,
        )
        wanted = arguments.seed or itertools.count(arguments.first)
        workers = 1 if arguments.seed else arguments.workers
        with contextlib.closing(outcomes(wanted, options, workers)) as played:
            for outcome in played:
                seeds.append(outcome.seed)
                faults.update(outcome.faults)
                counts.update(outcome.counts)
                for violation in outcome.violations:
                    broken.setdefault(violation.rule, []).append(outcome.seed)
                if arguments.seed or (outcome.violations and (stories := stories - 1) >= 0):
                    print("", *outcome.story, sep="\n", flush=True)
                if len(seeds) % 100 == 0:
                    print(f"{len(seeds):,} worlds, {faults.total():,} faults", flush=True)
                if not arguments.seed and faults.total() >= arguments.faults:
                    break
    print_summary(seeds, faults, counts, broken, time.monotonic() - began)
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
