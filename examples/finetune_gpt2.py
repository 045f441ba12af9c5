"""Fine-tune a pretrained GPT-2 on a text file, with each step under a memory budget.

    pip install ".[gpt2]"
    python examples/finetune_gpt2.py --text book.txt --budget 640MiB --out tuned

The budget is one line, `jx.checkpoint` on the whole step, with Adam and with donated buffers. It
prints the compiled step's memory beside the budget, and without it. It trains on padded
batches of paragraphs, and gives the loss on the last tenth, which is held out, before and after.
Then the tuned model goes on from `--prompt`, with a cache.
"""

import argparse
import re
import time
from pathlib import Path

import gpt2
import jax
import numpy as np
import optax
from measure import temporary_bytes
from text_file import read_text

import jaxext as jx

MIB = 2**20
DONATED = (0, 1)
HELD_OUT_BATCHES = 4
GENERATED_TOKENS = 40


def split(paragraphs, length):
    """Pieces of at most `length` inputs to train on, and the last tenth of them to measure on."""
    count = sum(map(len, paragraphs))
    if count < 2 * (length + 1):
        raise ValueError(
            f"The text has {count} tokens, but --length {length} needs {2 * (length + 1)}. "
            "Give more text or a smaller --length."
        )
    pieces = [x[at : at + length + 1] for x in paragraphs for at in range(0, len(x) - 1, length)]
    if len(pieces) < 2:
        raise ValueError("The text needs two paragraphs that are longer than one token.")
    held_out = max(len(pieces) // 10, 1)
    return pieces[:-held_out], pieces[-held_out:]


def batch_of(pieces, numbers, length):
    """Up to `length` inputs from each piece, and one more token to predict."""
    return gpt2.padded([pieces[k] for k in numbers], length + 1)


def held_out_loss(model, pieces, batch, length):
    numbers = np.linspace(0, len(pieces) - 1, HELD_OUT_BATCHES * batch).astype(int)
    loss = jax.jit(gpt2.GPT2.loss)
    batches = (batch_of(pieces, row, length) for row in numbers.reshape(-1, batch))
    return float(np.mean([loss(model, tokens) for tokens in batches]))


def continued(model, tokenizer, prompt):
    tokens = gpt2.padded([prompt], len(prompt))
    steps = min(GENERATED_TOKENS, model.config.Pos.size - len(prompt))
    more = model.generate(tokens, steps, jax.random.key(0)).array[0]
    return tokenizer.decode([*prompt.tolist(), *more.tolist()])


def optimiser_for(steps, rate):
    schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, steps // 10, steps + 1)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))


def train(model, batches, optimiser, steps, within_budget):
    """The tuned model, and the temporary bytes of its step without the budget and with it."""

    def update(model, state, tokens):
        value, gradient = jax.value_and_grad(gpt2.GPT2.loss)(model, tokens)
        change, state = optimiser.update(gradient, state)
        return optax.apply_updates(model, change), state, value

    state, tokens = optimiser.init(model), batches()
    plain, budgeted = (
        jax.jit(fn, donate_argnums=DONATED).lower(model, state, tokens).compile()
        for fn in (update, within_budget(update))
    )
    memory = {"without": temporary_bytes(plain), "with the budget": temporary_bytes(budgeted)}
    for label, nbytes in memory.items():
        print(f"The step's temporaries {label}: {nbytes / MIB:.1f} MiB")
    for step in range(steps):
        start = time.perf_counter()
        model, state, value = budgeted(model, state, batches())
        loss = float(value)
        print(
            f"step {step + 1:4}  loss {loss:.3f}  {time.perf_counter() - start:.2f} s", flush=True
        )
    return model, memory


def finetune(options):
    text = read_text(options.text)
    within_budget = jx.checkpoint(memory_budget=options.budget, donate_argnums=DONATED)
    model = gpt2.load_model(options.model)
    batch, length = options.batch, options.length
    if length > model.config.Pos.size:
        raise ValueError(f"--length is {length}, but the model takes {model.config.Pos.size}.")
    tokenizer = gpt2.tokenizer_of(options.model)
    paragraphs = [gpt2.tokenize(tokenizer, x) for x in re.split(r"\n\s*\n", text)]
    training, held_out = split(paragraphs, length)
    prompt = held_out[0][: 1 + length // 16]
    if options.prompt is not None:
        prompt = gpt2.tokenize(tokenizer, options.prompt)
    if not 0 < len(prompt) < model.config.Pos.size:
        raise ValueError(
            f"--prompt has {len(prompt)} tokens. Give 1 to {model.config.Pos.size - 1}."
        )
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)  # Fail now, rather than after training.
    rng = np.random.default_rng(0)
    batches = lambda: batch_of(training, rng.integers(len(training), size=batch), length)

    before = held_out_loss(model, held_out, batch, length)
    print(f"Held-out loss before training: {before:.3f}\nThe budget: {options.budget}", flush=True)
    optimiser = optimiser_for(options.steps, options.rate)
    model, memory = train(model, batches, optimiser, options.steps, within_budget)
    after = held_out_loss(model, held_out, batch, length)
    print(f"Held-out loss after training: {after:.3f}")
    if options.out:
        gpt2.save(model, options.model, options.out)
    print(f"\n{continued(model, tokenizer, prompt)}")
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
    add("--budget", default="640MiB", help="temporary memory for a step")
    add("--batch", type=positive, default=4, help="paragraphs in a step")
    add("--length", type=positive, default=128, help="a longer paragraph is cut up")
    add("--steps", type=positive, default=30, help="steps of Adam")
    add("--rate", type=float, default=1e-4, help="the highest learning rate")
    add("--prompt", help="what the tuned model goes on from (default: some held-out text)")
    add("--out", type=Path, help="a folder for the tuned model, which --model can load")
    try:
        return finetune(parser.parse_args(argv))
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
