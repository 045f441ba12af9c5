"""A long run of numbered random programs, which can stop and resume. Any generator may use it.

A generator gives `attempt(number)`, which returns the names of the checks that it made or raises,
and `describe(number)`, which returns the program as text. `attempt` runs in a worker process, so
it must pickle, and a crash or a hang is only that program's failure.
"""

import argparse
import collections
import faulthandler
import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import pathlib
import resource
import sys
import time
import traceback
import warnings

import pytest

#: A program runs a few times only, so XLA should spend no time on its speed.
XLA_FLAGS = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
#: A worker is replaced once it has held `RETIRE` bytes, and is refused more than `MEMORY`.
RETIRE, MEMORY = 2 * 2**30, 8 * 2**30


def _serve(pipe, attempt):
    os.environ["XLA_FLAGS"] = f"{XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    if os.environ.get("JAX_PLATFORMS") == "cpu":  # A GPU's driver maps far more than it uses.
        limits = {MEMORY, *resource.getrlimit(resource.RLIMIT_DATA)} - {resource.RLIM_INFINITY}
        resource.setrlimit(resource.RLIMIT_DATA, (min(limits), min(limits)))
    faulthandler.enable()
    gc.freeze()
    gc.set_threshold(200_000, 50, 1000)  # Frequent collections take a large share of the time.
    warnings.simplefilter("error")
    while True:
        number, start = pipe.recv(), time.process_time()
        try:
            record = {"checks": attempt(number)}
        except (Exception, pytest.fail.Exception):
            record = {"error": traceback.format_exc(limit=-6)}
        held = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        full = held * (1 if sys.platform == "darwin" else 1024) > RETIRE
        pipe.send((record | {"seconds": round(time.process_time() - start, 2)}, full))


class _Worker:
    def __init__(self, attempt):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, attempt), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, number, timeout):
        self.number, self.deadline = number, time.monotonic() + timeout
        self.pipe.send(number)

    def finish(self):
        """The record of the program, and whether this worker must be replaced."""
        if not self.pipe.poll():
            return {"error": "The worker hung: it gave no answer within the time limit."}, True
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return {"error": f"The worker crashed, with exit code {self.process.exitcode}."}, True

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def records(attempt, numbers, jobs=1, timeout=120):
    """Yield a record for each number as it ends, with its "checks" or its "error"."""
    pending, busy, idle = collections.deque(numbers), [], []
    try:
        while pending or busy:
            while pending and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker(attempt))
                busy[-1].begin(pending.popleft(), timeout)
            first = min(busy, key=lambda worker: worker.deadline)
            left = max(first.deadline - time.monotonic(), 0)
            ready = multiprocessing.connection.wait([worker.pipe for worker in busy], left)
            worker = next((worker for worker in busy if worker.pipe in ready), first)
            record, spent = worker.finish()
            busy.remove(worker)
            if spent:
                worker.stop()
            else:
                idle.append(worker)
            yield {"number": worker.number, **record}
    finally:
        for worker in busy + idle:
            worker.stop()


def parser(package):
    """The options of every run. A generator may add its own."""
    parser = argparse.ArgumentParser(f"python -m {package}")
    parser.add_argument("count", type=int, help="how many programs to check")
    parser.add_argument("--first", type=int, default=0, help="the number of the first program")
    parser.add_argument("--log", type=pathlib.Path, help="skip what passed in this file, and add")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each program")
    return parser


def run(args, attempt, describe):
    """Check the programs that `args` names, print each failure, and return the exit status."""
    lines = args.log.read_text().splitlines() if args.log and args.log.exists() else []
    known = {record["number"]: record for record in map(json.loads, lines)}
    numbers = range(args.first, args.first + args.count)
    pending = [n for n in numbers if "checks" not in known.get(n, ())]
    for record in records(attempt, pending, args.jobs, args.timeout):
        number = record["number"]
        known[number] = record
        if args.log:
            with args.log.open("a") as log:
                print(json.dumps(record), file=log)
        if "error" in record:
            print(f"Number {number}:", describe(number), record["error"], sep="\n", flush=True)
    counts = collections.Counter(
        name for n in numbers for name in known[n].get("checks", ["failed"]) or ["ill-conditioned"]
    )
    seconds = sum(known[n].get("seconds", 0) for n in numbers)
    summary = ", ".join(f"{n} {name}" for name, n in sorted(counts.items()))
    print(f"{args.count} programs in {seconds:.0f} s of CPU time: {summary}")
    return int("failed" in counts)
