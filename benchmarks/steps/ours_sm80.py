"""Our step on the routes that an A100 takes."""

import functools

import xtrain_jax as xt
from benchmarks.steps import on_jax, ours, turns

if __name__ == "__main__":
    with xt.architecture("sm_80"):
        turns.serve(functools.partial(on_jax.stages, ours.trainer))
