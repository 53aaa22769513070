"""Operations written in bounded arithmetic, as a user would write another."""

from typing import Any

import numpy as np


def softmax(x: Any) -> Any:
    """Whatever is subtracted from a whole row cancels, so the maximum is taken as a plain array, with no error."""
    powers = np.exp(x - x.value.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + eps) * weight + bias


def rms_norm(x: Any, weight: Any, eps: float) -> Any:
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps) * weight


def attention(
    q: Any, k: Any, v: Any, *, scale: float, mask: Any, scores_type: str | None, probabilities_type: str, flushes: bool
) -> Any:
    """`mask` is added to the scores. Kernels may divide by the sum before or after they round the probabilities."""
    scores = q @ k.mT * scale
    if scores_type:
        scores = scores.rounded(scores_type, any_scale=True)
    probabilities = softmax(scores if mask is None else scores + mask).rounded(probabilities_type, any_scale=True)
    if flushes:  # in a fused kernel, which divides last and so holds a row's largest as 1
        probabilities = (probabilities / probabilities.value.max(-1, keepdims=True)).flushed(probabilities_type)
    return probabilities @ v / probabilities.sum(-1, keepdims=True)
