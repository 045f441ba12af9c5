import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image


def test_the_fit_improves_and_is_drawn(example, tmp_path):
    flags = "--size 32 --blobs 120 --steps 150 --out".split()
    psnr = example("fit_image").main([*flags, str(tmp_path / "fit.png")])
    assert psnr[-1] > max(22, psnr[0] + 8)
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


def test_the_kernel_against_whole_images(example):
    module, rng, shape = example("fit_image"), np.random.default_rng(0), (20, 27)
    centres, radii = rng.uniform(-4, 30, (12, 2)), rng.uniform(1, 3, (12, 2))
    args = centres, radii, rng.normal(size=12), rng.normal(size=(12, 3))

    def one_blob(centre, radius, angle, colour):
        pixel = jnp.stack(jnp.indices(shape), -1)
        cell = pixel - jnp.floor(centre)
        turn = jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]])
        weight = jnp.exp(-(((pixel - centre) @ turn / radius) ** 2).sum(-1) / 2)
        return colour[:, None, None] * weight * ((cell >= -7) & (cell <= 8)).all(-1)

    def with_gradients(f):
        image, pull_back = jax.vjp(f, *args)
        return image, *pull_back(jnp.cos(image))

    found = jax.jit(lambda: with_gradients(lambda *xs: module.paint(*xs, shape=shape)))()
    wanted = jax.jit(lambda: with_gradients(lambda *xs: jax.vmap(one_blob)(*xs).sum(0)))()
    for x, y in zip(found, wanted, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "pixels, value",
    [
        (np.full((4, 8), 51, np.uint8), 0.2),
        (np.full((4, 8), 51 * 257, np.uint16), 0.2),
        (np.zeros((4, 8, 4), np.uint8), 1.0),
    ],
    ids=["grey", "16-bit", "transparent"],
)
def test_kinds_of_picture(example, tmp_path, pixels, value):
    Image.fromarray(pixels).save(tmp_path / "in.png")
    image = example("fit_image").read_image(tmp_path / "in.png", 4)
    np.testing.assert_allclose(image, np.full((2, 4, 3), value), atol=1e-6)


def test_a_file_that_is_no_picture(example, capsys):
    with pytest.raises(SystemExit):
        example("fit_image").main(["--image", __file__])
    assert "test_fit_image.py as an image" in capsys.readouterr().err
