"""Import `jax-triton`, or say which versions do not fit."""

import importlib
import importlib.metadata
import re
import types

#: The oldest release of each package that works, and the first that has not been tried.
_RANGES = {"triton": ("3.6", "3.10"), "jax-triton": ("0.4.1", "0.5"), "jax": ("0.11.2", "0.13")}
_TMA_TF32 = 11


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _problems(installed: dict[str, str], too_new: bool) -> list[str]:
    problems = []
    for package, version in installed.items():
        low, high = _RANGES[package]
        if _numbers(version) < _numbers(low) or (too_new and _numbers(version) >= _numbers(high)):
            problems.append(f"`{package}>={low},<{high}` in place of {version}")
    return problems


def import_jax_triton(name: str) -> types.ModuleType:
    """A release that is too new is blamed only if the import fails."""
    installed = {}
    try:
        installed["jax"] = importlib.import_module("jax").__version__
        installed["triton"] = importlib.import_module("triton").__version__
        installed["jax-triton"] = importlib.metadata.version("jax-triton")
        if problems := _problems(installed, too_new=False):
            raise ImportError(problems)
        # jax-triton reads this code of a dtype as it is imported, and Triton 3.6 lacks it.
        driver = importlib.import_module("triton.backends.nvidia.driver")
        vars(driver).setdefault("TMA_TF32", _TMA_TF32)
        return importlib.import_module("jax_triton")
    except (ImportError, AttributeError) as error:
        if problems := _problems(installed, too_new=True):
            advice = f"Install {' and '.join(problems)}"
        elif "jax-triton" not in installed and "triton" in installed:
            advice = "To keep this Triton, run `pip install --no-deps jax-triton absl-py`"
        else:
            advice = "Run `pip install 'jaxext[triton]'` (it needs Python 3.12 or later)"
        raise ImportError(
            f"{name}: the `triton` back end needs `triton` and `jax-triton` in versions that fit, "
            f"and a GPU. {advice}, or leave `backend` unset."
        ) from error
