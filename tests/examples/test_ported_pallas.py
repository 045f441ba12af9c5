import pytest


@pytest.mark.slow
def test_ported_pallas(example, capsys):
    example("ported_pallas").main(["--blocks", "2"])
    out = capsys.readouterr().out
    assert "The values agree" in out and "The gradients agree" in out
