import pytest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def test_numpyro_finds_the_period(example, capsys):
    pytest.importorskip("numpyro")
    assert example("switch_numpyro").main(["--draws", "40"]) == pytest.approx([12] * 2, 0.1)
    assert "s with the switch" in capsys.readouterr().out


def test_diffrax_finds_the_rates(example):
    module = example("switch_diffrax")
    for rates in module.main(["--steps", "120"]):
        assert rates == pytest.approx(module.TRUTH, 0.05)


def test_gymnax_learns_to_balance(example):
    pytest.importorskip("gymnax")
    assert min(example("switch_gymnax").main(["--updates", "60"])) > 100
