import pytest


@pytest.mark.slow
def test_long_rollout(example, tmp_path):
    flags = "--steps 2000 --size 12 --iterations 8 --saving 100 --compare --out".split()
    losses, saving = example("long_rollout").main([*flags, str(tmp_path)])
    assert saving >= 100 and losses[-1] < losses[0] / 2
    for name in ("fit.png", "plans.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
