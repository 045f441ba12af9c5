"""Each workload in PyTorch, eager and compiled, in the fastest spellings that we found."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Fn = Callable[..., Any]
warnings.filterwarnings("ignore", "Sparse")


def histogram(shape: tuple[int, ...], x: Tensor) -> Tensor:
    return torch.bincount(x, minlength=shape[0])


def message_passing(_: object, x: Tensor, w: Tensor, src: Tensor, dst: Tensor) -> Tensor:
    return torch.zeros_like(x).index_add_(0, dst, w[:, None] * x.index_select(0, src))


def splat(shape: tuple[int, int], points: Tensor, values: Tensor) -> Tensor:
    cell, side = points.detach().floor(), shape[1]
    (i, j), (u, v) = cell.long().unbind(1), (points - cell).unbind(1)
    image, at = torch.zeros(shape[0] * side), i * side + j
    for step, w in (0, (1 - u) * (1 - v)), (1, (1 - u) * v), (side, u * (1 - v)), (side + 1, u * v):
        image = image.scatter_add(0, at + step, w * values)
    return image.view(shape)


def csr_matvec(
    _: object, data: Tensor, x: Tensor, indices: Tensor, indptr: Tensor, row_of: Tensor
) -> Tensor:
    if data.requires_grad:  # The gradient of a sparse tensor goes through a dense one.
        return torch.zeros_like(x).index_add_(0, row_of, data * x.index_select(0, indices))
    return torch.sparse_csr_tensor(indptr, indices, data, (len(x), len(x))) @ x


def selective_scan(_: object, x: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    h, ys = torch.zeros(len(x), *a.shape), []
    for x_t, dt, b_t, c_t in zip(*(z.unbind(1) for z in (x, delta, b, c)), strict=True):
        h = torch.exp(dt[..., None] * a) * h + (dt * x_t)[..., None] * b_t[:, None]
        ys.append((h * c_t[:, None]).sum(-1))
    return torch.stack(ys, 1)


def layer_norm(_: object, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, scale.shape, scale, bias)


def cross_entropy(_: object, logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels.long(), reduction="none")


def _attend(*parts: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in parts)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def attention(_: object, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _attend(q[None], k[None], v[None])[0]


def embedding_bag(_: object, table: Tensor, ids: Tensor) -> Tensor:
    return F.embedding_bag(ids, table, mode="sum")


def product(_: object, a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def linear_cross_entropy(_: object, x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(_, x @ w, labels)


def grouped_matmul(_: object, x: Tensor, w: Tensor, sizes: Tensor) -> Tensor:
    pairs = zip(x.split(sizes.tolist()), w.unbind(), strict=True)
    return torch.cat([part @ matrix for part, matrix in pairs])


def transformer(_: object, table: Tensor, head: Tensor, *rest: Tensor) -> Tensor:
    *weights, tokens = rest
    x, norm = F.embedding(tokens[:, :-1], table), lambda x: F.layer_norm(x, x.shape[-1:])
    for at in range(0, len(weights), 4):
        qkv, mix, up, down = weights[at : at + 4]
        parts = (y.unflatten(-1, (-1, 64)) for y in (norm(x) @ qkv).chunk(3, -1))
        x = x + _attend(*parts).flatten(2) @ mix
        x = x + F.gelu(norm(x) @ up, approximate="tanh") @ down
    return F.cross_entropy(norm(x).flatten(0, 1) @ head, tokens[:, 1:].flatten().long())


#: The compiler would unroll a long loop, or stops at a sparse tensor or at sizes from the data.
_EAGER = {"histogram", "selective_scan", "grouped_matmul"}


def peers(
    name: str, arrays: list[np.ndarray], floats: int, like: np.ndarray, both: bool
) -> dict[str, Fn]:
    args = [torch.tensor(x, requires_grad=both and k < floats) for k, x in enumerate(arrays)]
    fn, cotangent = functools.partial(globals()[name], like.shape), torch.tensor(like)
    forms = {"PyTorch": fn}
    if name not in _EAGER and (both or name != "csr_matvec"):
        torch.compiler.reset()  # Partials share one frame, which goes eager after 8 compilations.
        forms["torch.compile"] = torch.compile(fn, dynamic=False)

    def run(fn: Fn) -> list[Tensor]:
        out = fn(*args)
        return [out.detach(), *(torch.autograd.grad(out, args[:floats], cotangent) if both else ())]

    return {label: functools.partial(run, form) for label, form in forms.items()}
