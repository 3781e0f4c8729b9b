"""The rule behind each built-in optimizer. Checkpoints store these names."""

from __future__ import annotations

from pure_embed_kernels.rules import builtin

from .method import Rule

BUILT_IN_RULES: dict[str, Rule] = {
    "sgd": builtin.sgd,
    "adagrad": builtin.adagrad,
    "rowwise_adagrad": builtin.rowwise_adagrad,
    "counter_adagrad": builtin.counter_adagrad,
    "cowclip_adagrad": builtin.cowclip_adagrad,
    "adam": builtin.adam,
    "partial_rowwise_adam": builtin.adam,
    "lamb": builtin.adam,
    "partial_rowwise_lamb": builtin.adam,
    "lars": builtin.lars,
    "ftrl": builtin.ftrl,
}
