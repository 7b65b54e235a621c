"""The gated delta rule on one token, as a decoding step takes it."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from pallas_kernels.delta import step as kernels
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import too_old
from xtrain_jax.dispatch.op import Arrays, Op
from xtrain_jax.ops.delta.reference import NORM_EPS


@dataclasses.dataclass(frozen=True)
class DeltaRuleStep(Op):
    """A variant of `rule`, a `GatedDeltaRule`. Its gradients are those of the plain form."""

    name = "gated_delta_rule"
    rule: Any

    def reference(self, *args: Any) -> Arrays:
        return self.rule.reference(*args)

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        seq, _, dk = avals[0].shape[-3:]
        if seq != 1 or dk > kernels.MAX_KEY_DIM:
            return f"a decoding step has one token, and keys of at most {kernels.MAX_KEY_DIM}"
        return too_old(target)

    def kernel(self, *args: Any) -> Arrays:
        q, k, v, g, beta, state, _, lengths = args
        shape = (v.shape[-2], k.shape[-1], v.shape[-1])
        state = jnp.zeros((*v.shape[:-3], *shape), g.dtype) if state is None else state
        is_token = None if lengths is None else lengths.ravel() > 0
        options: Any = dict(scale=self.rule.scale, norm_eps=NORM_EPS if self.rule.normalize_qk else None)
        return kernels.step(q, k, v, g, beta, state.reshape(-1, *shape), is_token, **options)
