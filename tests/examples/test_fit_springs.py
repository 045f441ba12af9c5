import pytest


@pytest.mark.slow
def test_it_recovers_the_physics(example, tmp_path, capsys):
    springs = example("fit_springs")
    physics = springs.main(["--springs", "128", "--out", str(tmp_path)])
    assert {name: float(x) for name, x in physics.items()} == pytest.approx(springs.TRUTH, 0.05)
    assert (tmp_path / "springs.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr()
    assert "under jx.fuse" in printed.out and "fitting: 100%" in printed.err
