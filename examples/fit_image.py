"""Fit an image with Gaussian blobs, by gradient descent through a kernel that paints them.

    python examples/fit_image.py --image photo.jpg --out fit_image.png

Each blob has a centre, two radii, an angle and a colour. The kernel adds each one into the pixels
near its centre. It has no backward pass: `jax.grad` derives one.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image, ImageOps

import jaxext as jx

WINDOW = 16  # A blob reaches this many pixels along each axis.
MAX_RADIUS = WINDOW / 6


@jx.kernel(
    out_shape=lambda *_, shape: jax.ShapeDtypeStruct((3, *shape), jnp.float32),
    grid=lambda centres, *_, shape: len(centres),
)
def paint(centres, radii, angles, colours, image, *, shape):
    """One program paints one blob."""
    blob = jx.program_id(0)
    y, x = centres[blob, 0], centres[blob, 1]
    top, left = (jnp.floor(z).astype(jnp.int32) - (WINDOW // 2 - 1) for z in (y, x))
    rows, columns = top + jnp.arange(WINDOW)[:, None], left + jnp.arange(WINDOW)[None]
    cos, sin = jnp.cos(angles[blob]), jnp.sin(angles[blob])
    along = (cos * (rows - y) + sin * (columns - x)) / radii[blob, 0]
    across = (cos * (columns - x) - sin * (rows - y)) / radii[blob, 1]
    patch = colours[blob][:, None, None] * jnp.exp(-(along**2 + across**2) / 2)[None]
    inside = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
    jx.atomic_add(image, (..., jx.ds(top, WINDOW), jx.ds(left, WINDOW)), patch, mask=inside[None])


def render(blobs, shape):
    radii = 0.3 + (MAX_RADIUS - 0.3) * jax.nn.sigmoid(blobs["sizes"])
    image = paint(blobs["centres"], radii, blobs["angles"], blobs["colours"], shape=shape)
    return image.transpose(1, 2, 0)


def read_image(path, size):
    """RGB in [0, 1], upright, on white where it is transparent, and `size` on its longer side."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to 8 bits, not scale it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(ImageOps.contain(image.convert("RGB"), (size, size)), np.float32) / 255


def scatter_blobs(target, count):
    """Round blobs at random places, each with its share of the colour that is there."""
    rng, shape = np.random.default_rng(0), target.shape[:2]
    centres = rng.uniform(0, shape, (count, 2))
    overlap = count * 2 * np.pi * (MAX_RADIUS * 0.75) ** 2 / np.prod(shape)
    blobs = dict(
        centres=centres,
        sizes=np.ones((count, 2)),
        angles=rng.uniform(0, np.pi, count),
        colours=target[*centres.astype(int).T] / max(overlap, 1),
    )
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), blobs)


def fit(blobs, target, steps):
    rates = dict(centres=0.3, sizes=0.1, angles=0.1, colours=0.02)
    optimiser = optax.adam(optax.cosine_decay_schedule(1.0, steps, alpha=0.05))
    loss = lambda blobs: ((render(blobs, target.shape[:2]) - target) ** 2).mean()

    @jax.jit
    def update(blobs, state):
        error, gradient = jax.value_and_grad(loss)(blobs)
        change, state = optimiser.update(gradient, state)
        return jax.tree.map(lambda x, rate, dx: x + rate * dx, blobs, rates, change), state, error

    state, psnr = optimiser.init(blobs), []
    for step in range(steps):
        blobs, state, error = update(blobs, state)
        psnr.append(-10 * np.log10(error))
        if step % 100 == 0 or step == steps - 1:
            print(f"step {step:4}  PSNR {psnr[-1]:.1f} dB")
    return blobs, psnr


def draw(path, images, psnr):
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    *panels, curve = figure.subplots(1, len(images) + 1)
    for panel, (title, image) in zip(panels, images.items(), strict=False):
        panel.imshow(np.clip(image, 0, 1))
        panel.set(title=title, xticks=[], yticks=[])
    curve.plot(psnr)
    curve.set(title="PSNR (dB)", xlabel="step")
    figure.savefig(path, dpi=110)


def main(argv=None):
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("--image", help="a picture (default: a portrait that Matplotlib ships)")
    parser.add_argument("--size", type=int, default=192, help="pixels along the longer side")
    parser.add_argument("--blobs", type=int, default=3000)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--out", type=Path, default=Path("fit_image.png"))
    options = parser.parse_args(argv)
    if min(options.size, options.blobs, options.steps) < 1:
        parser.error("--size, --blobs and --steps must be at least 1")
    path = options.image or cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    try:
        target = read_image(path, options.size)
    except OSError as error:
        parser.error(f"cannot read {path} as an image ({error}). Give a PNG or JPEG file.")
    options.out.parent.mkdir(parents=True, exist_ok=True)

    start = scatter_blobs(target, options.blobs)
    blobs, psnr = fit(start, target, options.steps)
    first, last = (render(x, target.shape[:2]) for x in (start, blobs))
    draw(options.out, {"target": target, "start": first, f"{options.blobs} blobs": last}, psnr)
    print(f"Saved {options.out}")
    return psnr


if __name__ == "__main__":
    main()
