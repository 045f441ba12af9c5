"""Fine-tune a pretrained GPT-2 on a text file, with the layers' gradient under a memory budget.

    pip install ".[gpt2]"
    python examples/finetune_gpt2.py --text book.txt --budget 256MiB --out tuned

It prints what each checkpoint plan would cost, the memory that XLA takes with and without the
budget, and the loss on the last tenth of the text, which is held out, before and after training.
"""

import argparse
import functools
from pathlib import Path

import gpt2
import jax
import numpy as np
import optax
from measure import temporary_bytes
from text_file import read_text

import jaxext as jx

MIB = 2**20
HELD_OUT_BATCHES = 4


def split(tokens, length):
    """Tokens to train on, and the last tenth, or at least one window, to measure on."""
    if len(tokens) < 2 * (length + 1):
        raise ValueError(
            f"The text has {len(tokens)} tokens, but --length {length} needs {2 * (length + 1)}. "
            "Give more text or a smaller --length."
        )
    held_out = max(len(tokens) // 10, length + 1)
    return tokens[:-held_out], tokens[-held_out:]


def windows(tokens, starts, length):
    """A batch of `length` inputs from each start, and one more token to predict."""
    return jx.named(tokens[starts[:, None] + np.arange(length + 1)], ("batch", "pos"))


def held_out_loss(model, tokens, batch, length):
    starts = np.linspace(0, len(tokens) - length - 1, HELD_OUT_BATCHES * batch).astype(int)
    loss = jax.jit(gpt2.GPT2.loss)
    batches = (windows(tokens, row, length) for row in starts.reshape(-1, batch))
    return float(np.mean([loss(model, tokens) for tokens in batches]))


def gradient_memory(loss, *args):
    """The bytes of temporary memory that XLA takes for a gradient. Nothing is run."""
    compiled = jax.jit(jax.value_and_grad(loss)).lower(*args).compile()
    return temporary_bytes(compiled)


def compare_memory(model, tokens):
    """Print the memory of the whole model and of the layers, which the budget covers."""
    x = jax.eval_shape(gpt2.GPT2.embed, model, tokens["pos", :-1])
    print(jx.remat_report(model.h.fold, x))
    layers = lambda inputs: inputs[0].fold(inputs[1]).sum().scalar()
    memory = {}
    print(f"\n{'temporary memory':18}{'layers':>12}{'whole model':>14}")
    for name, variant in (("with the budget", model), ("without", model.with_remat(False))):
        part = gradient_memory(layers, (variant.h, x))
        whole = gradient_memory(gpt2.GPT2.loss, variant, tokens)
        print(f"{name:18}{part / MIB:8.1f} MiB{whole / MIB:10.1f} MiB")
        memory[name] = part
    budget = model.h.gradient_checkpointing.memory_budget
    verdict = "held" if memory["with the budget"] <= budget else "was exceeded"
    print(f"The layers' budget of {budget / MIB:.1f} MiB {verdict}.\n")
    return memory


def train(model, batches, steps, rate):
    schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, steps // 10, steps + 1)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(model, state, tokens):
        loss, gradient = jax.value_and_grad(gpt2.GPT2.loss)(model, tokens)
        change, state = optimiser.update(gradient, state)
        return optax.apply_updates(model, change), state, loss

    state = optimiser.init(model)
    for step in range(steps):
        model, state, loss = update(model, state, batches())
        print(f"step {step + 1:4}  loss {float(loss):.3f}", flush=True)
    return model


def finetune(options):
    text = read_text(options.text)
    policy = jx.ScanCheckpointPolicy(memory_budget=options.budget)
    model = gpt2.load_model(options.model).with_remat(policy)
    batch, length = options.batch, options.length
    if length > model.config.Pos.size:
        raise ValueError(f"--length is {length}, but the model takes {model.config.Pos.size}.")
    training, held_out = split(gpt2.tokenize(options.model, text), length)
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)  # Fail now, rather than after training.
    rng = np.random.default_rng(0)
    batches = lambda: windows(training, rng.integers(len(training) - length, size=batch), length)

    memory = compare_memory(model, batches())
    before = held_out_loss(model, held_out, batch, length)
    print(f"Held-out loss before training: {before:.3f}", flush=True)
    model = train(model, batches, options.steps, options.rate)
    after = held_out_loss(model, held_out, batch, length)
    print(f"Held-out loss after training: {after:.3f}")
    if options.out:
        gpt2.save(model, options.model, options.out)
    return before, after, memory


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def main(argv=None):
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    add("--text", help="a text file (default: the documentation that ships with Python)")
    add("--budget", default="256MiB", help="temporary memory for the layers' gradient")
    add("--batch", type=positive, default=4, help="windows of text in a step")
    add("--length", type=positive, default=128, help="tokens in a window")
    add("--steps", type=positive, default=30, help="steps of Adam")
    add("--rate", type=float, default=1e-4, help="the highest learning rate")
    add("--out", type=Path, help="a folder for the tuned model, which --model can load")
    try:
        return finetune(parser.parse_args(argv))
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
