"""Write random programs in plain `jax.numpy` and `lax`.

A variable's first letter is its kind: `s` a scalar, `v` a vector of 4, `m` a 4 × 4 matrix, `h` a
history of 6 × 4, `i` an integer that is often out of range, `p` a bool and `k` a random key.
"""

import random
import re

EXPRESSIONS = {
    "s": """
        $s * $s + 0.5; jnp.sin($s); $v @ $v; $v.sum(); $v.max(); $v[$i]; $m[$i, $i]; jnp.trace($m)
        jnp.where($p, $s, 2.0); jax.nn.logsumexp($v); $h[$i].mean(); $h.sum() / 8; $i % 3 * $s
        jax.random.normal($k); $v.at[$i].get(mode="fill", fill_value=0.25); softsign($s)
        jnp.linalg.det(spd($m)) / 500; $i.astype("int8").astype("float32") / 128 + $s
        jnp.linalg.slogdet(spd($m))[1]; ($p & $p).astype("bfloat16") + $s; jnp.abs($s) ** 1.5
    """,
    "v": """
        $v + $s; $v * $v; jnp.tanh($m @ $v); $v @ $m; $m[$i]; $m[:, $i]; $h[$i]; $m.sum(0); $v[::-1]
        jnp.roll($v, 1); jnp.roll($v, $i); $v.at[$i].set($s); $v.at[$i].add($s); jnp.cumsum($v)
        jnp.stack([$s, $s, $v[0], 1.0]); jnp.where($v > $s, $v, $s); jnp.sort($v); clipped($v)
        jax.nn.softmax($v); jax.random.uniform($k, (4,)); jnp.linalg.solve(spd($m), $v)
        lax.dynamic_slice($h.ravel(), [$i], [4]); $v[jnp.array([$i, 0, $i, 3])]; $h.max(0)
        jnp.take($v, $i + jnp.arange(4), mode="wrap"); jnp.pad($v[1:3], 1); $v - $v.mean()
        jax.checkpoint(lambda a: jnp.sin(a) * $s)($v); lax.stop_gradient($v) * $s
        jax.grad(lambda a: jnp.cos(a * $v).sum())($v); lax.select_n($i % 3, $v, $v, $v)
    """,
    "m": """
        $m @ $m / 2; $m.T * $s; jnp.outer($v, $v); $m + $v; $m.at[$i].set($v); jnp.diag($v) - $m
        $m.at[:, $i].add($v); jnp.linalg.cholesky(spd($m)); jnp.linalg.inv(spd($m)); $h[1:5]
        $h.T @ $h / 4; jnp.einsum("ab,cb->ac", $m, $m); jnp.tril($m); $v[:, None] - $v
    """,
    "h": """
        $h.at[$i].set($v); $h.at[$i].add($v); $h.at[$i, $i].set($s); $h.at[$i].set($h[$i] * $s)
        lax.dynamic_update_slice($h, $m, ($i, $i * 0)); jnp.where($p, $h, $h); jnp.roll($h, 1, 0)
        $h @ $m / 2; $h.at[jnp.array([$i, $i])].add($v); $h.at[$i].set($v).at[$i].add($s)
    """,
    "i": """
        $i + 1; $i - $i; $i * 3 % 7; $i // 2; jnp.argmax($v).astype("int32"); $i ^ 5; -$i
        jax.random.randint($k, (), -5, 8, "int32"); ($v > 0.1).sum(dtype="int32")
        ($i * 100).astype("uint8").astype("int32"); jnp.where($p, $i, 2)
    """,
    "p": "$s > 0.1; $i < 2; $i % 2 == 0; ($v > 0.3).any(); ~$p; jax.random.bernoulli($k); $p | $p",
    "k": "jax.random.fold_in($k, $i); jax.random.split($k)[1]",
}
EXPRESSIONS = {
    kind: [x.strip() for x in re.split("[;\n]", text) if x.strip()]
    for kind, text in EXPRESSIONS.items()
}
#: What the batch does with `y`, the examples' results.
ENDINGS = ["y", "y", "y.sum(0)", "y - y.mean(0)", "y * y.max(0)", "y[::-1] + y", "y.T @ y / 16"]
#: Where `fuse` goes.
PLACES = ["example", "batch", "batch", "derivatives", "derivatives", "checkpoint"]


class Writer:
    def __init__(self, number):
        self.rng, self.lines, self.count = random.Random(number), [], 0

    def fresh(self, kind):
        self.count += 1
        return f"{kind}{self.count}"

    def pick(self, names, kind):
        found = [name for name in names if name[0] == kind]
        return found[-1] if self.rng.random() < 0.5 else self.rng.choice(found)

    def expression(self, names, kind):
        text = self.rng.choice(EXPRESSIONS[kind])
        return re.sub(r"\$(\w)", lambda match: self.pick(names, match[1]), text)

    def say(self, depth, line):
        self.lines.append("    " * depth + line)

    def block(self, names, depth, length):
        for _ in range(length):
            if depth < 3 and self.rng.random() < 0.25 / depth:
                self.control(names, depth, self.rng.choice(["scan", "fori", "while", "cond"]))
            else:
                name = self.fresh(self.rng.choice("ssvvvmhhipk"))
                self.say(depth, f"{name} = {self.expression(names, name[0])}")
                names.append(name)

    def function(self, names, depth, kinds, extra=(), stacked=False):
        """A function from a tuple of some kinds to another. Its values stay bounded."""
        name, params = self.fresh("f"), [self.fresh(kind) for kind in kinds]
        self.say(depth, f"def {name}({', '.join([*extra, 'state'])}):")
        self.say(depth + 1, f"{', '.join(params)}, = state")
        inner = [*names, *extra, *params]
        self.block(inner, depth + 1, self.rng.randint(0, 3))
        results = []
        for kind in kinds:
            text = (
                self.pick(inner, kind) if self.rng.random() < 0.25 else self.expression(inner, kind)
            )
            results.append(f"jnp.sin({text})" if kind in "svm" else text)
        state = f"same(state, {', '.join(results)})"
        self.say(
            depth + 1, f"return {state}, {self.pick(inner, 'v')}" if stacked else f"return {state}"
        )
        return name

    def control(self, names, depth, which):
        rng = self.rng
        kinds = [rng.choice("svvmhh"), *rng.choices("svmhipk", k=rng.randint(0, 2))]
        start = f"({', '.join(self.pick(names, kind) for kind in kinds)},)"
        results = [self.fresh(kind) for kind in kinds]
        target, i = f"({', '.join(results)},)", self.pick(names, "i")
        if which == "scan":
            f = self.function(names, depth, kinds, [self.fresh("v")], stacked=True)
            results.append(self.fresh("h"))
            options = f"{self.pick(names, 'h')}, reverse={rng.random() < 0.3}"
            loop = f"lax.scan(lambda c, x: {f}(x, c), wide({start}), {options})"
            line = f"{target}, {results[-1]} = {loop}"
        elif which == "cond":
            branches = [self.function(names, depth, kinds) for _ in range(rng.choice([1, 2, 3]))]
            line = (
                f"{target} = lax.switch({i}, [{', '.join(branches)}, lambda c: c], wide({start}))"
            )
        else:
            f = self.function(names, depth, kinds, [self.fresh("i")])
            if which == "fori":
                line = f"{target} = fori_loop({rng.choice([3, f'{i} % 6'])}, {f}, wide({start}))"
            else:
                test = f"lambda c: c[0].sum() < {rng.choice([0.3, 1.1, 9])}"
                line = f"{target} = while_loop({i} % 7, {test}, {f}, wide({start}))"
        self.say(depth, line)
        names += results

    def program(self):
        rng, names = self.rng, ["s0", "m0", "v0", "h0", "i0", "k0", "p0"]
        self.say(0, "def example(s0, m0, v0, h0, i0, k0):")
        self.say(1, "p0 = i0 > 0")
        self.block(names, 1, rng.randint(0, 2))
        self.control(names, 1, rng.choice(["scan", "scan", "fori", "while"]))
        self.block(names, 1, rng.randint(0, 2))
        terms = {"s": "{}", "v": "{}", "m": "{}.sum(1)", "h": "jnp.cos({}).sum(0)"}
        total = " + ".join(terms[x[0]].format(x) for x in ["v0", *names[7:]] if x[0] in terms)
        self.say(1, f"return {total}, {self.pick(names, 'i')}")
        batch = rng.choice([0, 3, 16, 19, 70])
        axes = [rng.choice([None, None, 0]), rng.choice([None, None, 0]), rng.choice([0, 0, 1])]
        axes += [rng.choice([None, 0, 0]) for _ in range(3)]
        self.say(0, f"batch, axes, place = {batch}, {axes}, {rng.choice(PLACES)!r}")
        self.say(0, f"ending = lambda y: {rng.choice(ENDINGS)}")
        return "\n".join(self.lines)


def numbered(number):
    return Writer(number).program()
