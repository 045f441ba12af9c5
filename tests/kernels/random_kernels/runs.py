"""A long run of numbered kernels, which can stop and resume."""

import argparse
import collections
import concurrent.futures
import functools
import gc
import itertools
import json
import multiprocessing
import pathlib
import random
import traceback

import jax
import pytest

from tests.kernels.random_kernels import check, generate

_attempts = itertools.count()


def attempt(number, **options):
    if next(_attempts) % 50 == 0:  # Collecting more often takes a large share of the time.
        gc.disable()
        jax.clear_caches()
        gc.collect()
    try:
        return {"number": number, "checks": check(generate(random.Random(number)), **options)}
    except (Exception, pytest.fail.Exception):
        return {"number": number, "error": traceback.format_exc(limit=-6)}


def _arguments():
    parser = argparse.ArgumentParser("python -m tests.kernels.random_kernels", description=__doc__)
    parser.add_argument("count", type=int, help="how many kernels to check")
    parser.add_argument("--first", type=int, default=0, help="the number of the first kernel")
    parser.add_argument("--log", type=pathlib.Path, help="skip what passed in this file, and add")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--backends", nargs="+", default=["debug", "xla", "cpu"])
    parser.add_argument("--values", action="store_true", help="check no derivatives")
    return parser.parse_args()


def main():
    args = _arguments()
    lines = args.log.read_text().splitlines() if args.log and args.log.exists() else []
    records = {record["number"]: record for record in map(json.loads, lines)}
    numbers = range(args.first, args.first + args.count)
    pending = [n for n in numbers if "checks" not in records.get(n, ())]
    one = functools.partial(attempt, backends=args.backends, derivatives=not args.values)
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(args.jobs, context) as pool:
        found = map(one, pending)
        if args.jobs > 1:  # In any order, so that a kernel that hangs holds up no other.
            futures = [pool.submit(one, number) for number in pending]
            found = (future.result() for future in concurrent.futures.as_completed(futures))
        for record in found:
            number = record["number"]
            records[number] = record
            if "error" in record:
                print(f"Kernel {number}:", generate(random.Random(number)), flush=True)
                print(record["error"], flush=True)
            if args.log:
                with args.log.open("a") as log:
                    print(json.dumps(record), file=log)
    counts = collections.Counter(
        name
        for n in numbers
        for name in records[n].get("checks", ["failed"]) or ["ill-conditioned"]
    )
    print(f"{args.count} kernels:", ", ".join(f"{n} {name}" for name, n in counts.items()))
    return int("failed" in counts)
