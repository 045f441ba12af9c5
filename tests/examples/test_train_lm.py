import functools
import re

import jax
import numpy as np
import pytest


@pytest.fixture
def lm(example):
    return example("train_lm")


@pytest.mark.slow
def test_forty_steps_cut_the_loss_by_a_fifth(lm, capsys):
    lm.main(["--steps", "40", "--backend", "cpu"])  # A named back end never falls back.
    out = capsys.readouterr().out
    losses = [float(x) for x in re.findall(r"loss (\d+\.\d{3})", out)]
    assert len(losses) == 5 and losses[-1] < 0.8 * losses[0]
    assert "sample:" in out and re.search(r"[\d,]+ tokens per second\n$", out)


@pytest.mark.slow
def test_data_parallel_training_gives_the_same_losses(lm, capsys, monkeypatch):
    monkeypatch.setattr(lm, "LENGTH", 16)
    monkeypatch.setattr(lm, "sample", lambda model, prompt, length: prompt)

    def losses(devices):
        lm.main(["--steps", "10", "--devices", str(devices)])
        return [float(x) for x in re.findall(r"loss (\d+\.\d{3})", capsys.readouterr().out)]

    alone = losses(1)
    assert len(alone) == 2
    np.testing.assert_allclose(losses(4), alone, atol=2e-3)


@pytest.mark.slow
def test_kernels_agree_with_the_plain_model_and_need_less_memory(lm):
    model = lm.Model(50, jax.random.key(0))
    batch = np.random.default_rng(0).integers(0, 50, (4, 129), np.int32)
    ours, plain = (
        jax.jit(jax.value_and_grad(functools.partial(lm.loss_of, parts=parts)))
        .lower(model, batch)
        .compile()
        for parts in (lm.KERNELS, lm.plain_parts())
    )
    for x, y in zip(*(jax.tree.leaves(step(model, batch)) for step in (ours, plain)), strict=False):
        np.testing.assert_allclose(x, y, atol=1e-4 * np.abs(y).max())
    assert ours.memory_analysis().temp_size_in_bytes < plain.memory_analysis().temp_size_in_bytes


@pytest.mark.slow
def test_compare_on_a_short_utf16_file(lm, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(lm, "BATCH", 2)
    monkeypatch.setattr(lm, "Layers", lm.Layers.resize(1))
    path = tmp_path / "short.txt"
    path.write_text("naïve café\r\n", encoding="utf-16", newline="")
    lm.main(["--text", str(path), "--steps", "2", "--compare"])
    out = capsys.readouterr().out
    assert out.startswith("11 characters, 10 of them distinct")
    assert len(re.findall(r"tokens per second +[\d.]+ MiB", out)) == 5


@pytest.mark.parametrize("content, message", [(b"", "empty"), (bytes(range(256)), "binary")])
def test_bad_files(lm, tmp_path, capsys, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(SystemExit):
        lm.main(["--text", str(tmp_path / "file")])
    assert message in capsys.readouterr().err.splitlines()[-1]
