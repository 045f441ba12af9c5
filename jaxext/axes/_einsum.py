"""`einsum`, in the three forms that Haliax has."""

import re
from collections.abc import Mapping, Sequence

from jax import lax
from jax.typing import DTypeLike

from jaxext.axes._axis import AxisSelector, describe, name_of
from jaxext.axes._dot import dot
from jaxext.axes._named import N, as_named
from jaxext.axes._shapes import rearrange

_REST = "..."
_WORDS = r"\s*(?:(?:\w+|\.\.\.)(?!\w)\s*)*"
_EQUATION = re.compile(rf"(?:\s*\{{({_WORDS})\}}\s*|({_WORDS}(?:,{_WORDS})*))->({_WORDS})")


def _words(text: str) -> list[str]:
    words = re.findall(r"\w+|\.\.\.", text)
    if len(set(words)) < len(words):
        raise ValueError(f"einsum: {text.strip()!r} has a name, or `...`, twice.")
    return words


def _by_position(terms: Sequence[str], arrays: Sequence[N], names: dict[str, str]) -> list[N]:
    """Each word takes the name of the first axis that it stands for, and the arrays follow it."""
    if len(terms) != len(arrays):
        raise ValueError(f"einsum: `equation` has {len(terms)} terms for {len(arrays)} arrays.")
    found = []
    for term, x in zip(terms, arrays, strict=True):
        words: list[str | None] = [*_words(term)]
        if _REST in words and len(words) <= x.ndim + 1:
            words[words.index(_REST) : words.index(_REST) + 1] = [None] * (x.ndim + 1 - len(words))
        if len(words) != x.ndim or _REST in words:
            raise ValueError(
                f"einsum: the term {term.strip()!r} does not fit the axes {describe(x.axes)}. "
                "Put spaces between its names."
            )
        for word, own in zip(words, x.axis_names, strict=True):
            if word and word not in names:  # Two words are two axes, even if the arrays say one.
                names[word] = f"{own}\0{word}" if own in names.values() else own
        pairs = zip(words, x.axis_names, strict=True)
        found.append(type(x)(x.array, [names[word] if word else own for word, own in pairs]))
    return found


def einsum(
    equation: str,
    *arrays: N,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    **aliases: AxisSelector,
) -> N:
    """Multiply arrays, and sum over the axes that the right side of `equation` leaves out.

    Args:
        equation: `"b d, d h -> b h"` has a word for each axis of each array, in order.
            `"{embed} -> "` lists names in no order, and keeps the axes that it does not list.
            `"-> batch hidden"` lists the result's axes alone. `...` stands for the other axes.
        aliases: The axis that a word stands for, where that is not its name.
    """
    if not isinstance(equation, str) or not (match := _EQUATION.fullmatch(equation)):
        raise ValueError(
            f"einsum: `equation` is {equation!r}. Write 'b d, d h -> b h', '{{embed}} -> ' or "
            "'-> batch hidden'."
        )
    unordered, ordered, result = match[1], (match[2] or "").strip(), _words(match[3])
    names: Mapping[str, str] = {word: name_of(axis) for word, axis in aliases.items()}
    operands: list[N] = [as_named(x) for x in arrays]
    if ordered:
        operands = _by_position(ordered.split(","), operands, names := dict(names))
    every = list(dict.fromkeys(name for x in operands for name in x.axis_names))
    listed, kept = (
        [names.get(word, word) for word in words if word != _REST]
        for words in (_words(unordered or "") or (list(names) if ordered else []), result)
    )
    if unknown := [name for name in (*listed, *kept) if name not in every]:
        raise ValueError(f"einsum: no array has the axis {unknown[0]!r}. They have {every}.")
    keeps_rest = _REST in result or unordered is not None
    summed = [x for x in every if x not in kept and (x in listed or not keeps_rest)]
    options = {"precision": precision, "preferred_element_type": preferred_element_type}
    found = dot(*operands, axis=summed, **options)  # pyright: ignore[reportArgumentType]
    order = [... if word == _REST else names.get(word, word) for word in result]
    found = rearrange(found, order if _REST in result else [..., *order])
    return type(found)(found.array, [name.partition("\0")[0] for name in found.axis_names])
