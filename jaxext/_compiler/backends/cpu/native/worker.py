"""Run LLVM in a process of its own, since a fault in LLVM ends the process that it runs in.

One worker compiles all modules, with `serve` in `llvm.py`.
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
from concurrent.futures import Future
from pathlib import Path
from typing import cast

import llvmlite

from jaxext._compiler.backends.cpu.native import llvm
from jaxext._compiler.ir.source import Unsupported
from jaxext._compiler.machine import Machine

_START = "import runpy, sys; sys.path += sys.argv[2:]; runpy.run_path(sys.argv[1])['serve']()"
_LOST = OSError, EOFError, pickle.UnpicklingError
#: The modules that may wait to be asked for.
_MOST_BEGUN = 256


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
    """It `is_possible` until a new process fails to answer, and one that did is `proven`.

    `begun` has code by its symbol.
    """

    def __init__(self) -> None:
        self.is_possible = True
        self.forget()

    def forget(self) -> None:
        self.lock, self.process, self.proven = threading.Lock(), None, None
        self.begun: dict[str, Future[bytes]] = {}

    def start(self) -> None:
        if self.process and self.process.poll() is not None:
            self.stop()
        if self.is_possible and not self.process:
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
            self.is_possible, self.proven = self.ask() is not None, self.process
        return self.is_possible


_worker = _Worker()
atexit.register(_worker.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_worker.forget)


def wake() -> None:
    """Let the worker load LLVM while this process writes a module."""
    if not _worker.process:
        with _worker.lock:
            _worker.start()


def _compile(text: str, symbol: str, machine: Machine, here: bool = False) -> bytes:
    target = cast(llvm.Processor, types.SimpleNamespace(**dataclasses.asdict(machine)))
    text = text.replace("define ptr @handler(", f"define ptr @{symbol}(")
    request = text, target, llvm.MOST_LINES
    if here:
        return llvm.emit(*request)
    answer = None
    with _worker.lock:
        for _ in range(2):  # Something else may have ended the worker.
            if answer := _worker.ask(*request) if _worker.is_ready() else llvm.emit(*request):
                break
    if answer is None:
        raise Unsupported("code on which LLVM crashed")
    if isinstance(answer, Exception):
        raise answer
    return answer


def begin(text: str, symbol: str, machine: Machine) -> None:
    """Start on what `compile_module` will be asked for, while the caller goes on."""
    future, begun = Future[bytes](), _worker.begun

    def run() -> None:
        try:
            future.set_result(_compile(text, symbol, machine))
        except Exception as error:
            future.set_exception(error)

    if symbol not in begun:
        with contextlib.suppress(RuntimeError):  # Python starts no thread as it exits.
            threading.Thread(target=run, name="jaxext LLVM").start()
            begun[symbol] = future
    for old in list(begun)[:-_MOST_BEGUN]:
        begun.pop(old, None)


def compile_module(text: str, symbol: str, machine: Machine, here: bool = False) -> bytes:
    """The object code of a module, whose `@handler` gets the name `symbol`.

    It becomes part of the StableHLO, so equal arguments must give equal bytes. A module that is
    known to compile can do so `here`, while the worker starts.
    """
    future = _worker.begun.pop(symbol, None)
    return future.result() if future else _compile(text, symbol, machine, here)
