"""NumPy's ways to write a sum of products, each as one batched matrix product."""

import math
import string

import numpy as np

from rawconv.errors import ProblemError
from rawconv.numerics.types import NumberType
from rawconv.reference.bounded import rules
from rawconv.reference.bounded.rules import Number


def matmul(a: Number, b: Number, form: NumberType) -> Number:
    if a.value.ndim == 1:
        product = matmul(a.rearranged(lambda part: part[np.newaxis]), b, form)
        return product.rearranged(lambda part: part.squeeze(-1 if b.value.ndim == 1 else -2))
    if b.value.ndim == 1:
        product = rules.matmul(a, b.rearranged(lambda part: part[:, np.newaxis]), form)
        return product.rearranged(lambda part: part[..., 0])
    return rules.matmul(a, b, form)


def einsum(subscripts: str, operands: list[Number], form: NumberType) -> Number:
    if not isinstance(subscripts, str) or not 1 <= len(operands) <= 2:
        raise ProblemError("einsum takes a string and one or two arrays here, since the errors depend on the order")
    terms, output = _labels(subscripts, [operand.value.ndim for operand in operands])
    if len(operands) == 1:
        return _arranged(operands[0], terms[0], output, form)
    left, right = terms
    batch = "".join(label for label in output if label in left and label in right)
    rows, columns = ("".join(label for label in output if label in term and label not in batch) for term in terms)
    depth = "".join(label for label in dict.fromkeys(left) if label in right and label not in output)
    a = _arranged(operands[0], left, batch + rows + depth, form)
    b = _arranged(operands[1], right, batch + depth + columns, form)
    row_shape = a.value.shape[len(batch) : len(batch + rows)]
    column_shape = b.value.shape[len(batch + depth) :]
    product = rules.matmul(
        a.rearranged(lambda part: part.reshape(*part.shape[: len(batch)], math.prod(row_shape), -1)),
        b.rearranged(lambda part: part.reshape(*part.shape[: len(batch)], -1, math.prod(column_shape))),
        form,
    ).rearranged(lambda part: part.reshape((*part.shape[:-2], *row_shape, *column_shape)))
    return _arranged(product, batch + rows + columns, output, form)


def _labels(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    """Of each operand's axes and the output's, with unused letters in the place of an ellipsis."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(ranks):
        raise ProblemError(f"einsum's subscripts {subscripts!r} name {len(terms)} arrays, but it has {len(ranks)}")
    unused = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    hidden = [unused[: rank - len(term.replace("...", ""))][::-1] for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1))
    spelled = [term.replace("...", letters) for term, letters in zip(terms, hidden, strict=True)]
    return spelled, output.replace("...", max(hidden, key=len))


def _arranged(x: Number, labels: str, wanted: str, form: NumberType) -> Number:
    """With the wanted axes in that order, and the others summed over."""
    others = "".join(label for label in dict.fromkeys(labels) if label not in wanted)
    moved = x.rearranged(lambda part: np.einsum(f"{labels}->{wanted}{others}", part))
    return rules.total(moved, tuple(range(-len(others), 0)), False, form) if others else moved
