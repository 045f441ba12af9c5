import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_long_rollout(tmp_path):
    main = runpy.run_path(str(ROOT / "examples" / "long_rollout.py"))["main"]
    flags = "--steps 2000 --size 12 --iterations 8 --saving 100 --compare --out".split()
    losses, saving = main([*flags, str(tmp_path)])
    assert saving >= 100 and losses[-1] < losses[0] / 2
    for name in ("fit.png", "plans.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", ["scan.md", "haliax.md"])
def test_docs_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    namespace = {"__name__": "docs"}
    for block in blocks:
        exec(block, namespace)
