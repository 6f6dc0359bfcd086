"""Keeps the modes and defaults that the caller has set in torch out of ckptcompat's own arithmetic."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Run the block as a fresh interpreter would. Never yield from inside it: the caller would run there too.

    The dtype and the precision belong to the whole process, so they are touched only if they differ.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if torch.empty(0).device.type != "cpu":  # Old releases do not report a `with torch.device`.
            stack.enter_context(torch.device("cpu"))
        if (dtype := torch.get_default_dtype()) != torch.float32:
            stack.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        _multiply_in_float32(stack)
        yield


def _multiply_in_float32(stack: ExitStack) -> None:
    matmul = getattr(torch.backends.mkldnn, "matmul", None)
    if matmul is None:  # Before 2.9, one setting serves all devices.
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            stack.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
    elif matmul.fp32_precision not in ("none", "ieee"):
        stack.callback(_restore, matmul, matmul.fp32_precision)
        matmul.fp32_precision = "ieee"


def _restore(matmul: Any, precision: str) -> None:
    matmul.fp32_precision = "none"  # It may have come from a wider setting, which it must go on following.
    if matmul.fp32_precision != precision:
        matmul.fp32_precision = precision
