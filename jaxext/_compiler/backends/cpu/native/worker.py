"""Run LLVM in processes of its own, since a fault in LLVM ends the process that it runs in.

Each worker compiles one module at a time, with `serve` in `llvm.py`.
"""

import atexit
import contextlib
import dataclasses
import os
import pickle
import subprocess
import sys
import threading
import types
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import cast

import llvmlite

from jaxext._compiler.backends.cpu.native import llvm
from jaxext._compiler.ir.source import Unsupported
from jaxext._compiler.machine import Machine, host

_START = "import runpy, sys; sys.path += sys.argv[2:]; runpy.run_path(sys.argv[1])['serve']()"
_LOST = OSError, EOFError, pickle.UnpicklingError
#: The modules that may wait to be asked for.
_MOST_BEGUN = 1024
#: More workers would only wait for Python to write their modules.
_MOST_WORKERS = 4
#: LLVM takes longer for a text of so many characters than a worker takes to start.
_LARGE_TEXT = 2**16


def _launch() -> subprocess.Popen[bytes] | None:
    """`None` where Python is part of another program, or may not start a process."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    if not is_python or hasattr(sys, "frozen"):
        return None
    script, packages = llvm.__file__, Path(llvmlite.__file__).parents[1]
    with contextlib.suppress(OSError):
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _START, script, packages],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=os.sep,  # On Windows, it would keep the user from deleting a folder.
            start_new_session=True,  # An interrupt from the terminal is for the user's program.
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    return None


class _Worker:
    """A process that has answered is `proven`."""

    def __init__(self) -> None:
        self.process = self.proven = None

    def start(self) -> None:
        if self.process and self.process.poll() is not None:
            self.stop()
        if not self.process:
            self.process = _launch()

    def stop(self) -> None:
        process, self.process = self.process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()

    def ask(self, *request: object) -> bytes | Exception | None:
        """`None` if there is no process, or it ends first."""
        answer = None
        try:
            if self.process and self.process.stdin and self.process.stdout:
                pickle.dump(request, self.process.stdin)
                self.process.stdin.flush()
                answer = pickle.load(self.process.stdout)
        except _LOST:
            pass
        finally:
            if answer is None:  # After an interrupt, it would answer the next request with this.
                self.stop()
        return answer

    def is_ready(self) -> bool:
        self.start()
        if not self.process or self.process is not self.proven:
            self.proven = self.process if self.ask() is not None else None
        return self.proven is not None


class _Pool:
    """The first worker stays. Others start for large modules that would wait, and end after those.

    Attributes:
        is_possible: It holds until a new process fails to answer.
        jobs: The modules that have a worker or wait for one.
        callers: The threads that wait for a result, and so leave their cores to workers.
        begun: The code of each text that has yet to be asked for.
    """

    def __init__(self) -> None:
        self.is_possible = True
        self.forget()

    def forget(self) -> None:
        self.changed, self.workers = threading.Condition(), [_Worker()]
        self.idle, self.jobs, self.callers = [*self.workers], 0, 0
        self.begun: dict[tuple[str, Machine], Future[bytes]] = {}

    def stop(self) -> None:
        for worker in [*self.workers]:
            worker.stop()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        with self.changed:
            self.callers += 1
            self.changed.notify_all()
        try:
            yield
        finally:
            with self.changed:
                self.callers -= 1

    @contextlib.contextmanager
    def worker(self, is_large: bool) -> Iterator[_Worker]:
        def has_room() -> bool:
            most = min(host().cores - (not self.callers), _MOST_WORKERS)
            return bool(self.idle) or (is_large and self.is_possible and len(self.workers) < most)

        worker = None
        try:
            with self.changed:
                self.jobs += 1
                self.changed.wait_for(has_room)
                worker = self.idle.pop() if self.idle else _Worker()
                self.workers += [worker] * (worker not in self.workers)
            yield worker
        finally:
            with self.changed:
                self.jobs -= 1
                self.idle += [worker] if worker else []
                while not self.jobs and len(self.idle) > 1:
                    self.workers.remove(spare := self.idle.pop())
                    spare.stop()
                self.changed.notify_all()


_pool = _Pool()
atexit.register(_pool.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget)


def wake() -> None:
    """Let a worker load LLVM while this process writes a module."""
    with _pool.changed:
        for worker in _pool.idle if _pool.is_possible else ():
            worker.start()


def _compile(text: str, machine: Machine) -> bytes:
    target = cast(llvm.Processor, types.SimpleNamespace(**dataclasses.asdict(machine)))
    answer = None
    with _pool.worker(len(text) >= _LARGE_TEXT) as worker:
        for _ in range(2):  # Something else may have ended the worker.
            _pool.is_possible = _pool.is_possible and worker.is_ready()
            if answer := worker.ask(text, target) if _pool.is_possible else llvm.emit(text, target):
                break
    if answer is None:
        raise Unsupported("code on which LLVM crashed")
    if isinstance(answer, Exception):
        raise answer
    return answer


def begin(text: str, machine: Machine) -> None:
    """Start on what `compile_module` will be asked for, while the caller goes on."""
    future, begun = Future[bytes](), _pool.begun

    def run() -> None:
        try:
            future.set_result(_compile(text, machine))
        except Exception as error:
            future.set_exception(error)

    if (text, machine) not in begun:
        with contextlib.suppress(RuntimeError):  # Python starts no thread as it exits.
            threading.Thread(target=run, name="jaxext LLVM").start()
            begun[text, machine] = future
    for old in list(begun)[:-_MOST_BEGUN]:
        begun.pop(old, None)


def compile_module(text: str, machine: Machine) -> bytes:
    """The object code. It becomes part of the StableHLO, so equal arguments give equal bytes."""
    future = _pool.begun.pop((text, machine), None)
    with _pool.waiting():
        return future.result() if future else _compile(text, machine)
