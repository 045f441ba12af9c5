"""GPT-2, written with named axes and `jaxext.ops`, and its loader.

The fields are named as in the published checkpoints, so that a state dict loads as it is. There is
no dropout. A batch of texts of different lengths is filled up on the right with `PAD`.
"""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Tokenizer

import jaxext as jx
from jaxext import NamedArray, axes

PAD = -1

#: The keys and the values so far, each `[batch, pos, head, width]` for one layer.
Cache = tuple[jax.Array, jax.Array]

# Variants of the architecture that this model lacks, and the only value that it takes for each.
FIXED_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


@dataclasses.dataclass(frozen=True)
class Config:
    Vocab: jx.Axis
    Pos: jx.Axis
    Layer: jx.Axis
    Embed: jx.Axis
    Head: jx.Axis
    Hidden: jx.Axis
    epsilon: float

    @staticmethod
    def from_json(settings: dict[str, Any]) -> "Config":
        for name, value in FIXED_SETTINGS.items():
            if settings.get(name, value) != value:
                raise ValueError(
                    f"config.json has {name}={settings[name]!r}, but this model needs {value!r}. "
                    "Give a plain GPT-2, such as distilbert/distilgpt2."
                )
        return Config(
            jx.Axis("vocab", settings["vocab_size"]),
            jx.Axis("pos", settings["n_positions"]),
            jx.Axis("layer", settings["n_layer"]),
            jx.Axis("embed", settings["n_embd"]),
            jx.Axis("head", settings["n_head"]),
            jx.Axis("hidden", settings.get("n_inner") or 4 * settings["n_embd"]),
            settings.get("layer_norm_epsilon", 1e-5),
        )


class Linear(eqx.Module):
    weight: NamedArray
    bias: NamedArray

    def __init__(self, In: jx.Axis, Out: jx.Axis) -> None:
        self.weight, self.bias = axes.zeros((In, Out)), axes.zeros(Out)

    def __call__(self, x: NamedArray) -> NamedArray:
        return axes.dot(x, self.weight, axis=self.weight.axes[0]) + self.bias


class Embedding(eqx.Module):
    weight: NamedArray

    def __init__(self, Index: jx.Axis, Embed: jx.Axis) -> None:
        self.weight = axes.zeros((Index, Embed))


class LayerNorm(eqx.Module):
    weight: NamedArray
    bias: NamedArray
    epsilon: float = eqx.field(static=True)

    def __init__(self, config: Config) -> None:
        self.weight, self.bias = axes.ones(config.Embed), axes.zeros(config.Embed)
        self.epsilon = config.epsilon

    def __call__(self, x: NamedArray) -> NamedArray:
        x = x.rearrange((..., "embed"))
        y = jx.ops.layer_norm(x.array, self.weight.array, self.bias.array, epsilon=self.epsilon)
        return jx.named(y, x.axes)


class Attention(eqx.Module):
    c_attn: Linear
    c_proj: Linear
    parts: tuple[jx.Axis, ...] = eqx.field(static=True)

    def __init__(self, config: Config) -> None:
        width = config.Embed.size
        self.c_attn = Linear(config.Embed, jx.Axis("qkv", 3 * width))
        self.c_proj = Linear(jx.Axis("heads", width), config.Embed)
        self.parts = jx.Axis("part", 3), config.Head, jx.Axis("width", width // config.Head.size)

    def _split(self, x: NamedArray) -> list[NamedArray]:
        qkv = axes.unflatten_axis(jx.checkpoint_name(self.c_attn(x), "qkv"), "qkv", self.parts)
        return list(axes.unbind(qkv.rearrange((..., "pos", "head", "width")), "part"))

    def _merge(self, mixed: jax.Array, like: NamedArray) -> NamedArray:
        heads = axes.flatten_axes(jx.named(mixed, like.axes), ("head", "width"), "heads")
        return self.c_proj(jx.checkpoint_name(heads, "attention"))

    def __call__(self, x: NamedArray, lengths: NamedArray) -> NamedArray:
        q, k, v = self._split(x)
        real = lengths.rearrange(q.axes[:-3]).array  # Blocks of padding are skipped.
        return self._merge(jx.ops.attention(q.array, k.array, v.array, query_seq_lengths=real), q)

    def extend(self, x: NamedArray, cache: Cache, start: NamedArray) -> tuple[NamedArray, Cache]:
        """Attend from the positions that begin at `start`, and enter their keys and values."""
        q, *new = self._split(x)
        enter = jax.vmap(lambda old, new, at: jax.lax.dynamic_update_slice_in_dim(old, new, at, 0))
        k, v = (enter(old, y.array, start.array) for old, y in zip(cache, new, strict=True))
        return self._merge(jx.ops.attention(q.array, k, v, query_offset=start.array), q), (k, v)


class Mlp(eqx.Module):
    c_fc: Linear
    c_proj: Linear

    def __init__(self, config: Config) -> None:
        self.c_fc = Linear(config.Embed, config.Hidden)
        self.c_proj = Linear(config.Hidden, config.Embed)

    def __call__(self, x: NamedArray) -> NamedArray:
        return self.c_proj(axes.gelu(jx.checkpoint_name(self.c_fc(x), "hidden")))


class Block(eqx.Module):
    ln_1: LayerNorm
    attn: Attention
    ln_2: LayerNorm
    mlp: Mlp

    def __init__(self, config: Config) -> None:
        self.ln_1, self.attn = LayerNorm(config), Attention(config)
        self.ln_2, self.mlp = LayerNorm(config), Mlp(config)

    def __call__(self, x: NamedArray, lengths: NamedArray) -> NamedArray:
        x += self.attn(self.ln_1(x), lengths)
        return x + self.mlp(self.ln_2(x))

    def extend(self, x: NamedArray, cache: Cache, start: NamedArray) -> tuple[NamedArray, Cache]:
        mixed, cache = self.attn.extend(self.ln_1(x), cache, start)
        return x + mixed + self.mlp(self.ln_2(x + mixed)), cache


class GPT2(eqx.Module):
    """The constructor gives only the shapes: take the weights from `load_model`."""

    wte: Embedding
    wpe: Embedding
    h: jx.nn.Stacked[Block]
    ln_f: LayerNorm
    config: Config = eqx.field(static=True)

    def __init__(self, config: Config) -> None:
        self.wte = Embedding(config.Vocab, config.Embed)
        self.wpe = Embedding(config.Pos, config.Embed)
        self.h = jx.nn.Stacked.init(config.Layer, Block)(config)
        self.ln_f = LayerNorm(config)
        self.config = config

    def with_remat(self, remat: Any) -> "GPT2":
        """The same weights, with another checkpoint policy for the layers."""
        layers = jx.nn.Stacked(self.h.stacked, self.h.Block, remat)
        return eqx.tree_at(lambda model: model.h, self, layers)

    def embed(self, tokens: NamedArray, start: NamedArray | int = 0) -> NamedArray:
        positions = start + axes.arange(tokens.resolve_axis("pos"))
        return self.wte.weight["vocab", axes.maximum(tokens, 0)] + self.wpe.weight["pos", positions]

    def logits(self, x: NamedArray) -> NamedArray:
        return axes.dot(self.ln_f(x), self.wte.weight, axis="embed")

    def __call__(self, tokens: NamedArray) -> NamedArray:
        """The logits of the next token. `tokens` has the axis "pos", and any batch axes."""
        return self.logits(self.h.fold(self.embed(tokens), lengths_of(tokens)))

    def loss(self, tokens: NamedArray) -> jax.Array:
        """The mean cross-entropy of each real token but the first, given those before it."""
        targets = tokens["pos", 1:]
        logits = self(tokens["pos", :-1]).rearrange((*targets.axes, "vocab"))
        losses = jx.ops.cross_entropy(logits.array, targets.array, ignore_index=PAD)
        return losses.sum() / jnp.maximum((targets.array != PAD).sum(), 1)

    @eqx.filter_jit
    def generate(self, prompts: NamedArray, steps: int, key: jax.Array | None = None) -> NamedArray:
        """The `steps` tokens after each prompt: sampled with `key`, or else the likeliest.

        `prompts` has the axes "batch" and "pos". Each step runs one position, against a cache.
        """
        config, prompts = self.config, prompts.rearrange(("batch", "pos"))
        (Batch, Prompt), lengths = prompts.axes, lengths_of(prompts)
        if Prompt.size + steps > config.Pos.size:
            raise ValueError(
                f"A prompt of {Prompt.size} tokens and {steps} more pass the model's "
                f"{config.Pos.size} positions. Shorten either."
            )

        def extend(tokens: NamedArray, cache: Cache, start: NamedArray) -> tuple[NamedArray, Cache]:
            x = self.embed(tokens, start).rearrange(("batch", "pos", "embed"))
            return self.h.scan_via(Block.extend)(x, cache, start)

        def step(state: tuple[NamedArray, Cache], i: jax.Array) -> tuple[Any, jax.Array]:
            logits = self.logits(state[0]).rearrange(("batch", "vocab")).array
            if key is not None:
                logits += jax.random.gumbel(jax.random.fold_in(key, i), logits.shape)
            token = logits.argmax(1)
            x, cache = extend(jx.named(token[:, None], ("batch", "pos")), state[1], lengths + i)
            return (x["pos", 0], cache), token

        heads = config.Head.size, config.Embed.size // config.Head.size
        empty = jnp.zeros((config.Layer.size, Batch.size, Prompt.size + steps, *heads))
        x, cache = extend(prompts, (empty, empty), 0 * lengths)
        last = jx.named(x.array[jnp.arange(Batch.size), lengths.array - 1], ("batch", "embed"))
        return jx.named(jax.lax.scan(step, (last, cache), jnp.arange(steps))[1].T, ("batch", "pos"))


def lengths_of(tokens: NamedArray) -> NamedArray:
    return (tokens != PAD).sum("pos")


def padded(texts: Sequence[np.ndarray], length: int) -> NamedArray:
    """A batch of the tokens of some texts, none of them longer than `length`."""
    rows = [np.pad(text, (0, length - len(text)), constant_values=PAD) for text in texts]
    return jx.named(np.stack(rows), ("batch", "pos"))


def find(source: str, filename: str) -> Path:
    """A file of the model in the folder `source`, or of the one of that name on Hugging Face."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        if not (folder / filename).is_file():
            raise ValueError(f"The folder {source} has no {filename}. Copy it in from the model.")
        return folder / filename
    try:
        return Path(hf_hub_download(source, filename))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{source} is not a folder, and Hugging Face gave no {filename} for that name. "
            f"Check the spelling and the connection. ({error})"
        ) from error


def load_model(source: str) -> GPT2:
    """The model in a folder or on Hugging Face, in float32."""
    config = Config.from_json(json.loads(find(source, "config.json").read_bytes()))
    path = find(source, "model.safetensors")
    try:
        state = safetensors.numpy.load_file(path)
        prefix = "transformer" if "transformer.wte.weight" in state else None
        return jx.nn.from_state_dict(eqx.filter_eval_shape(GPT2, config), state, prefix)
    except (safetensors.SafetensorError, KeyError) as error:
        raise ValueError(
            f"{path} does not hold this model's weights: {error}. "
            "Download it again, or run `git lfs pull` if the folder is a clone."
        ) from error


def tokenizer_of(source: str) -> CompiledTokenizer:
    return Tokenizer.from_file(find(source, "tokenizer.json")).compile()


def tokenize(tokenizer: CompiledTokenizer, text: str) -> np.ndarray:
    """The tokens of the whole of `text`."""
    return np.array(tokenizer.encode(text, padding=None, truncation=None).ids, np.int32)


def save(model: GPT2, source: str, folder: Path) -> None:
    """Write `model`, with the settings and tokenizer of `source`, as a folder that loads again."""
    folder.mkdir(parents=True, exist_ok=True)
    for filename in ("config.json", "tokenizer.json"):
        (folder / filename).write_bytes(find(source, filename).read_bytes())
    state = jax.device_get(jx.nn.to_state_dict(model, "transformer"))
    safetensors.numpy.save_file(state, folder / "model.safetensors")
