"""Fine-tune a pretrained GPT-2 on a text file, with its gradient under a memory budget.

    pip install ".[gpt2]"
    python examples/finetune_gpt2.py --text book.txt --budget 256MiB --out tuned

The budget is one line, `jx.checkpoint` on the loss of the whole model. It prints the plan, the
gradient's measured memory and time at three budgets and with none, and the loss on the last tenth
of the text, which is held out, before and after training.
"""

import argparse
import functools
from pathlib import Path

import gpt2
import jax
import numpy as np
import optax
from measure import seconds, temporary_bytes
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


def budgeted_loss(budget):
    return jx.checkpoint(gpt2.GPT2.loss, memory_budget=budget)


def compare_budgets(loss, model, tokens):
    """Print the gradient's cost with no budget, with that of `loss`, and with two in between."""
    report = jx.remat_report(loss, model, tokens)
    print(f"{report}\n\n{'budget':>12}{'memory':>14}{'time':>10}")

    def measure(loss, budget=None):
        compiled = jax.jit(jax.value_and_grad(loss)).lower(model, tokens).compile()
        memory, time = temporary_bytes(compiled), seconds(compiled, model, tokens, rounds=3)
        label = f"{budget / MIB:.1f} MiB" if budget else "none"
        print(f"{label:>12}{memory / MIB:10.1f} MiB{time:8.2f} s", flush=True)
        return memory

    plain, budget = measure(gpt2.GPT2.loss), report.chosen.policy.memory_budget
    for thirds in (2, 1) if budget < plain else ():
        between = budget + (plain - budget) * thirds // 3
        measure(budgeted_loss(between), between)
    return {"without": plain, "with the budget": measure(loss, budget)}


def train(loss, model, batches, steps, rate):
    schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, steps // 10, steps + 1)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(model, state, tokens):
        value, gradient = jax.value_and_grad(loss)(model, tokens)
        change, state = optimiser.update(gradient, state)
        return optax.apply_updates(model, change), state, value

    state = optimiser.init(model)
    for step in range(steps):
        model, state, value = update(model, state, batches())
        print(f"step {step + 1:4}  loss {float(value):.3f}", flush=True)
    return model


def finetune(options):
    text = read_text(options.text)
    loss = budgeted_loss(options.budget)
    model = gpt2.load_model(options.model)
    batch, length = options.batch, options.length
    if length > model.config.Pos.size:
        raise ValueError(f"--length is {length}, but the model takes {model.config.Pos.size}.")
    training, held_out = split(gpt2.tokenize(options.model, text), length)
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)  # Fail now, rather than after training.
    rng = np.random.default_rng(0)
    batches = lambda: windows(training, rng.integers(len(training) - length, size=batch), length)

    memory = compare_budgets(loss, model, batches())
    before = held_out_loss(model, held_out, batch, length)
    print(f"\nHeld-out loss before training: {before:.3f}", flush=True)
    model = train(loss, model, batches, options.steps, options.rate)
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
    add("--budget", default="256MiB", help="temporary memory for the gradient")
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
