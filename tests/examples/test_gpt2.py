import json
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxext as jx

SETTINGS = dict(vocab_size=37, n_positions=20, n_layer=3, n_embd=24, n_head=2)
ENGLISH = (
    "The train left the station early in the morning, and by the time the sun came up it had "
    "reached the coast. Most of the passengers were still asleep. A young woman looked out of the "
    "window and thought about the family that she had not seen for more than ten years."
)


def plain_logits(state, tokens, heads):
    """GPT-2 in `jax.numpy`, straight from the checkpoint's arrays."""
    get = lambda name: state[f"transformer.{name}"]
    linear = lambda x, name: x @ get(f"{name}.weight") + get(f"{name}.bias")

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * get(f"{name}.weight") + get(f"{name}.bias")

    length = tokens.shape[1]
    x = get("wte.weight")[tokens] + get("wpe.weight")[:length]
    for i in range(sum(name.endswith("ln_1.bias") for name in state)):
        qkv = jnp.split(linear(norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn"), 3, -1)
        q, k, v = (part.reshape(*tokens.shape, heads, -1) for part in qkv)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1])
        weights = jax.nn.softmax(jnp.where(np.tri(length, dtype=bool), scores, -jnp.inf))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)
        x += linear(mixed, f"h.{i}.attn.c_proj")
        y = linear(norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc")
        y = y / 2 * (1 + jnp.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3)))
        x += linear(y, f"h.{i}.mlp.c_proj")
    return norm(x, "ln_f") @ get("wte.weight").T


def assert_agrees(model, state, tokens, heads, tolerance):
    """Compare the logits, the loss and every gradient, and return the loss."""

    def plain(state):
        logits = plain_logits(state, tokens[:, :-1], heads)
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], -1)
        return -picked.mean(), logits

    def ours(model):
        named = jx.named(tokens, ("batch", "pos"))
        logits = model(named["pos", :-1]).rearrange(("batch", "pos", "vocab"))
        return model.loss(named), logits.array

    state = {name: x for name, x in state.items() if not name.endswith(".attn.bias")}  # A mask.
    (loss, logits), gradient = jax.jit(jax.value_and_grad(plain, has_aux=True))(state)
    wanted = dict(gradient, loss=loss, logits=logits)
    (loss, logits), gradient = jax.jit(jax.value_and_grad(ours, has_aux=True))(model)
    found = dict(jx.nn.to_state_dict(gradient, "transformer"), loss=loss, logits=logits)
    assert found.keys() == wanted.keys()
    for name in wanted:
        x, y = np.asarray(found[name]), np.asarray(wanted[name])
        assert x.shape == y.shape and np.abs(x - y).max() < tolerance * np.abs(y).max(), name
    return float(loss)


@pytest.fixture
def state():
    n = SETTINGS["n_embd"]
    shapes = {"wte.weight": (37, n), "wpe.weight": (20, n), "ln_f.weight": n, "ln_f.bias": n}
    layer = {"ln_1": (n,), "attn.c_attn": (n, 3 * n), "attn.c_proj": (n, n)}
    layer |= {"ln_2": (n,), "mlp.c_fc": (n, 4 * n), "mlp.c_proj": (4 * n, n)}
    for i in range(SETTINGS["n_layer"]):
        for name, shape in layer.items():
            shapes |= {f"h.{i}.{name}.weight": shape, f"h.{i}.{name}.bias": shape[-1]}
    rng = np.random.default_rng(0)
    return {f"transformer.{k}": rng.normal(0, 0.3, s).astype(np.float32) for k, s in shapes.items()}


@pytest.fixture
def folder(tmp_path, state):
    (tmp_path / "config.json").write_text(json.dumps(SETTINGS))
    safetensors.numpy.save_file(state, tmp_path / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(37)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text.txt").write_text("w1 w2 w3 w4 w5\n" * 60, encoding="utf-16")
    return tmp_path


def flags(folder, *more):
    return ["--model", str(folder), "--text", str(folder / "text.txt"), "--length", "16", *more]


@pytest.mark.slow
def test_logits_and_gradients(example, folder, state):
    tokens = np.random.default_rng(1).integers(37, size=(2, 14))
    model = example("gpt2").load_model(str(folder))
    policy = jx.ScanCheckpointPolicy(save_block_internals=("qkv", "attention", "hidden"))
    assert_agrees(model.with_remat(policy), state, tokens, heads=2, tolerance=1e-4)


@pytest.mark.slow
def test_padding_changes_no_loss_and_no_gradient(example, folder, state):
    gpt2, texts = (
        example("gpt2"),
        np.split(np.random.default_rng(1).integers(37, size=21), [14, 19]),
    )

    def plain(state):
        logits = (jax.nn.log_softmax(plain_logits(state, x[None, :-1], 2)[0]) for x in texts)
        picked = [y[np.arange(len(y)), x[1:]] for x, y in zip(texts, logits, strict=True)]
        return -jnp.concatenate(picked).mean()

    expected, wanted = jax.jit(jax.value_and_grad(plain))(state)
    model, tokens = gpt2.load_model(str(folder)), gpt2.padded(texts, 16)
    loss, gradient = jax.jit(jax.value_and_grad(gpt2.GPT2.loss))(model, tokens)
    np.testing.assert_allclose(loss, expected, 1e-5)
    for name, x in jx.nn.to_state_dict(gradient, "transformer").items():
        np.testing.assert_allclose(x, wanted[name], 0, 1e-4 * np.abs(wanted[name]).max(), name)


def test_generating_with_a_cache_is_as_running_the_whole_text(example, folder, state):
    gpt2, prompts = example("gpt2"), [np.array([3, 1, 4, 1, 5]), np.array([9]), np.array([2, 6])]
    model, key = gpt2.load_model(str(folder)), jax.random.key(0)
    found = np.asarray(model.generate(gpt2.padded(prompts, 6), 7, key).array)
    texts = np.stack(
        [np.pad([*x, *y], (0, 6 - len(x))) for x, y in zip(prompts, found, strict=True)]
    )
    logits = jax.jit(plain_logits, static_argnums=2)(state, texts, 2)
    for i in range(7):
        last = jnp.stack([row[len(x) - 1 + i] for row, x in zip(logits, prompts, strict=True)])
        expected = jax.random.categorical(jax.random.fold_in(key, i), last)
        np.testing.assert_array_equal(found[:, i], expected)
    with pytest.raises(ValueError, match="6 tokens and 15 more pass the model's 20"):
        model.generate(gpt2.padded(prompts, 6), 15)


def test_a_checkpoint_with_no_prefix_in_half_precision(example, folder, state):
    bare = {name.removeprefix("transformer."): x.astype(np.float16) for name, x in state.items()}
    safetensors.numpy.save_file(bare, folder / "model.safetensors")
    for name, x in jx.nn.to_state_dict(example("gpt2").load_model(str(folder))).items():
        np.testing.assert_array_equal(x, bare[name].astype(np.float32), strict=True)


@pytest.mark.slow
def test_fine_tuning(example, folder, state, capsys):
    more = "--steps 60 --rate 0.02 --budget 450KiB --out".split()
    before, after, memory = example("finetune_gpt2").main(flags(folder, *more, f"{folder}/tuned"))
    assert after < before / 4
    assert memory["with the budget"] <= 450 * 1024 < memory["without"]
    printed = capsys.readouterr().out
    assert "budget: 450KiB" in printed and len(re.findall(r"temporaries .*MiB", printed)) == 2

    gpt2 = example("gpt2")
    tokens = gpt2.tokenize(gpt2.tokenizer_of(f"{folder}/tuned"), "w1 w2 w3 w4")
    tuned = jx.nn.to_state_dict(gpt2.load_model(f"{folder}/tuned"), "transformer")
    logits = jax.jit(plain_logits, static_argnums=2)(tuned, tokens[None], 2)
    assert logits.argmax(-1).tolist() == [[2, 3, 4, 5]]


@pytest.mark.parametrize(
    "more, files, message",
    [
        (["--length", "21"], {}, "--length is 21, but the model takes 20"),
        (["--prompt", ""], {}, "--prompt has 0 tokens"),
        (["--budget", "lots"], {}, "`memory_budget` must be"),
        ([], {"text.txt": "w1 w2"}, "has 2 tokens, but --length 16 needs 34"),
        ([], {"text.txt": ""}, "text.txt is empty"),
        ([], {"tokenizer.json": None}, "has no tokenizer.json"),
        ([], {"model.safetensors": "a git-lfs pointer"}, "does not hold this model's weights"),
        ([], {"config.json": json.dumps(SETTINGS | {"n_layer": 4})}, "no key 'transformer.h.3"),
        ([], {"config.json": '{"model_type": "llama"}'}, "model_type='llama'"),
    ],
)
def test_bad_input(example, folder, more, files, message):
    for name, text in files.items():
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    with pytest.raises(SystemExit, match=message):
        example("finetune_gpt2").main(flags(folder, *more))


@pytest.mark.skipif(
    os.environ.get("JAXEXT_TEST_HUB") != "1", reason="JAXEXT_TEST_HUB=1 downloads 350 MB for this"
)
def test_the_pretrained_model(example):
    gpt2, name = example("gpt2"), "distilbert/distilgpt2"
    model = gpt2.load_model(name).with_remat(jx.ScanCheckpointPolicy(memory_budget="160MiB"))
    state = safetensors.numpy.load_file(gpt2.find(name, "model.safetensors"))
    tokens = gpt2.tokenize(gpt2.tokenizer_of(name), ENGLISH)
    loss = assert_agrees(model, state, tokens[None], heads=12, tolerance=1e-3)
    assert 2 < loss < 3.5  # Guessing among the 50,257 tokens gives 10.8.
