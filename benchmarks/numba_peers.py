"""The forward pass of each workload as a Numba `parallel=True` kernel, on NumPy arrays."""

import functools

import numba
import numpy as np
from numba import prange

_FAST = {"reassoc", "contract", "arcp", "nsz", "afn"}
kernel = numba.njit(parallel=True, fastmath=_FAST)
PARTS = numba.get_num_threads()
ONE = np.float32(1)


@kernel
def histogram(x, like):
    counts = np.zeros((PARTS, len(like) + 16), np.int32)
    for part in prange(PARTS):
        own = counts[part]
        for i in range(part * len(x) // PARTS, (part + 1) * len(x) // PARTS):
            own[x[i]] += 1
    return counts.sum(0)[: len(like)]


@kernel
def message_passing(x, w, src, dst, like):
    sums = np.zeros((PARTS, x.shape[0], x.shape[1]), np.float32)
    for part in prange(PARTS):
        for e in range(part * len(w) // PARTS, (part + 1) * len(w) // PARTS):
            target, source, weight = sums[part, dst[e]], x[src[e]], w[e]
            for k in range(x.shape[1]):
                target[k] += weight * source[k]
    for node in prange(len(x)):
        for part in range(1, PARTS):
            for k in range(x.shape[1]):
                sums[0, node, k] += sums[part, node, k]
    return sums[0]


@kernel
def splat(points, values, like):
    images = np.zeros((PARTS, like.shape[0], like.shape[1]), np.float32)
    for part in prange(PARTS):
        image = images[part]
        for k in range(part * len(values) // PARTS, (part + 1) * len(values) // PARTS):
            x, y = np.floor(points[k, 0]), np.floor(points[k, 1])
            i, j, u, v = int(x), int(y), points[k, 0] - x, points[k, 1] - y
            image[i, j] += (ONE - u) * (ONE - v) * values[k]
            image[i, j + 1] += (ONE - u) * v * values[k]
            image[i + 1, j] += u * (ONE - v) * values[k]
            image[i + 1, j + 1] += u * v * values[k]
    return images.sum(0)


@kernel
def csr_matvec(data, x, indices, indptr, row_of, like):
    out = np.empty_like(like)
    for row in prange(len(out)):
        total = np.float32(0)
        for k in range(indptr[row], indptr[row + 1]):
            total += data[k] * x[indices[k]]
        out[row] = total
    return out


@kernel
def selective_scan(x, delta, a, b, c, like):
    y = np.empty_like(x)
    for i in prange(len(x)):
        h = np.zeros_like(a)
        for t in range(x.shape[1]):
            for d in range(x.shape[2]):
                dt, total = delta[i, t, d], np.float32(0)
                for n in range(a.shape[1]):
                    h[d, n] = np.exp(dt * a[d, n]) * h[d, n] + dt * x[i, t, d] * b[i, t, n]
                    total += h[d, n] * c[i, t, n]
                y[i, t, d] = total
    return y


@kernel
def layer_norm(x, scale, bias, like):
    out, n = np.empty_like(x), x.shape[1]
    for row in prange(len(x)):
        total = squares = np.float32(0)
        for k in range(n):
            total += x[row, k]
        mean = total / np.float32(n)
        for k in range(n):
            squares += (x[row, k] - mean) ** 2
        factor = ONE / np.sqrt(squares / np.float32(n) + np.float32(1e-5))
        for k in range(n):
            out[row, k] = (x[row, k] - mean) * factor * scale[k] + bias[k]
    return out


@kernel
def cross_entropy(logits, labels, like):
    out = np.empty_like(like)
    for row in prange(len(out)):
        top, total = logits[row, 0], np.float32(0)
        for k in range(logits.shape[1]):
            top = max(top, logits[row, k])
        for k in range(logits.shape[1]):
            total += np.exp(logits[row, k] - top)
        out[row] = np.log(total) + top - logits[row, labels[row]]
    return out


@kernel
def attention(q, k, v, like):
    length, heads, width = q.shape
    out = np.zeros_like(q)
    for head in prange(heads):
        keys, values, scores = k[:, head].copy(), v[:, head].copy(), np.empty(length, np.float32)
        for i in range(length):
            query, result, top, total = q[i, head], out[i, head], np.float32(-np.inf), np.float32(0)
            for j in range(i + 1):
                score = np.float32(0)
                for d in range(width):
                    score += query[d] * keys[j, d]
                scores[j] = score * np.float32(width**-0.5)
                top = max(top, scores[j])
            for j in range(i + 1):
                weight = np.exp(scores[j] - top)
                total += weight
                for d in range(width):
                    result[d] += weight * values[j, d]
            for d in range(width):
                result[d] /= total
    return out


def peers(name, arrays, floats, like, both):
    if both or name not in globals():
        return {}
    return {"Numba": functools.partial(globals()[name], *arrays, like)}
