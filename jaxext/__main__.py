"""Run a Python program with `jx.fuse_all()` on, and otherwise as `python` would.

JAX reads its environment variables when it is imported, and the program may still set them. So
nothing here imports JAX: the switch goes on when the program has.
"""

import argparse
import atexit
import builtins
import importlib.abc
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
import tokenize
import types
from collections.abc import Callable, Sequence

_USAGE = "python -m jaxext [--report] (script.py | -m module) [argument ...]"


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls a function when JAX has been imported, or jaxext if that is what imports JAX."""

    def __init__(self, then: Callable[[], None]) -> None:
        self.then = then

    def find_spec(
        self, fullname: str, *_: object, **__: object
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname not in ("jax", "jaxext"):
            return None
        specs = (x.find_spec(fullname, None) for x in sys.meta_path if x is not self)
        if not (spec := next(filter(None, specs), None)) or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: types.ModuleType) -> None:
            if self not in sys.meta_path:
                return execute(module)
            sys.meta_path.remove(self)  # Not before now, as a library may only look for JAX.
            execute(module)
            self.then()

        spec.loader.exec_module = execute_and_call
        return spec


def _switch_on(report: bool) -> None:
    """Now if JAX is there, and otherwise when it comes."""
    reports: list[Callable[[], object]] = [lambda: "The program did not import JAX."]

    def switch_on() -> None:
        from jaxext import fuse_all

        reports.append(fuse_all(report=report).report)

    if report:
        atexit.register(lambda: print(f"\njaxext's report\n\n{reports[-1]()}", file=sys.stderr))
    if "jax" in sys.modules:
        return switch_on()
    del sys.modules["jaxext"]  # It was left empty for this command.
    if not importlib.util.find_spec("jaxext"):  # It lies in the folder that `-m` searched.
        sys.path.append(os.path.dirname(os.path.dirname(__file__)))
    sys.meta_path.insert(0, _AfterImport(switch_on))


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m jaxext", _USAGE, __doc__ and __doc__.splitlines()[0]
    )
    parser.add_argument("--report", action="store_true", help="say at exit what was compiled")
    parser.add_argument("-m", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", help="a script, a folder or a zip file, or the name of a module")
    # What follows the program is its own, even `--` and `--help`.
    end = next((k + 1 for k, word in enumerate(words) if not word.startswith("-")), len(words))
    options = parser.parse_args(words[:end])
    options.arguments = words[end:]
    return options


def _read(script: str) -> str:
    try:
        with tokenize.open(script) as file:
            return file.read()
    except OSError as error:
        advice = "Check the path, or use `-m` for a module."
        print(f"jaxext: can't open {script!r}: {error.strerror}. {advice}", file=sys.stderr)
        sys.exit(2)
    except (SyntaxError, UnicodeDecodeError) as error:
        sys.exit(f"jaxext: can't read {script!r}: {error}. Save it as UTF-8.")


def _hide_own_frames(error: BaseException) -> None:
    """Make the traceback that Python is about to print start in the program."""
    hook, frames = sys.excepthook, error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    sys.excepthook = lambda kind, error, _: hook(kind, error.with_traceback(frames), frames)


def main() -> None:
    options = _parse(sys.argv[1:])
    path = os.path.abspath(options.program)
    is_folder = not options.m and pkgutil.get_importer(path) is not None
    source = None if options.m or is_folder else _read(options.program)
    sys.argv = ["-m" if options.m else options.program, *options.arguments]
    if not options.m and (is_folder or not sys.flags.safe_path):
        first = path if is_folder else os.path.dirname(os.path.realpath(path))
        sys.path[: 0 if sys.flags.safe_path else 1] = [first]
    _switch_on(options.report)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    try:
        if source is None:  # Python itself calls this. The public functions restore `__main__`.
            run = vars(runpy)["_run_module_as_main"]
            run(options.program if options.m else "__main__", options.m)
        else:
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(module).update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except SystemExit:
        raise
    except BaseException as error:
        _hide_own_frames(error)
        raise


if __name__ == "__main__":
    main()
