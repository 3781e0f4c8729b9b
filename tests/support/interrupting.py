"""Ctrl-C at a chosen line of the library."""

import sys
import threading

import torch

from helpers import ROOT

LIBRARY = str(ROOT / "pure_embed"), str(ROOT / "kernels")


def interrupted_at(line, call):
    """Raises KeyboardInterrupt before the `line`-th line that `call` runs in the library.

    Returns the exception, whose traceback the caller keeps as a notebook does; or None if `call` ran fewer lines.
    """
    left = line

    def trace(frame, event, _):
        nonlocal left
        if not frame.f_code.co_filename.startswith(LIBRARY):
            return None
        left -= event == "line"
        if left == 0:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.settrace(None)
    return KeyboardInterrupt() if left <= 0 else None  # `fit` catches it


def modes():
    """All that the library may change of this thread's torch."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch._C._dispatch_tls_local_include_set().raw_repr(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        torch._C._functorch.get_dynamic_layer_stack_depth(),
    )


def in_another_thread(call):
    """Its result. A thread that is left waiting for a lock fails the test, and does not hang it."""
    results = []
    thread = threading.Thread(target=lambda: results.append(call()), daemon=True)
    thread.start()
    thread.join(30)
    (result,) = results
    return result
