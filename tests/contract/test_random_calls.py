"""Every op matches its textbook formula at random shapes, dtypes and options. See docs/testing.md."""

import collections
import faulthandler
import inspect
import itertools
import os
import random
import re
import sys
import time
import traceback

import jax
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from tests.contract.random_calls.case import CALLS, Case, Trial
from tests.contract.table import ANY_DTYPE, PUBLIC_OPS
from tests.support.hardware import GPU, KERNEL_ROUTE, ON_HOPPER, can_run
from xtrain_jax.testing import jax_patches

SECONDS, SEED, ONLY, CASE = (
    os.environ.get(f"XTRAIN_RANDOM_{x}") for x in ("SECONDS", "SEED", "ONLY", "CASE")
)
SECONDS_TO_HANG = 600
CARD = str(GPU or target.H100)
ON_KERNELS = [op for op in CALLS if ON_HOPPER or op in {x.name for x in ANY_DTYPE if x.interpreted}]
# The options that no call gives by name. The ops' own tests have them.
NOT_DRAWN = {
    *("key", "dropout"),  # Decoding takes no mask that would tell the textbook what is dropped.
    "axis_name",
    *("mu_dtype", "nu_dtype", "w", "bits", "group_size"),  # They follow from the arrays that are drawn.
    *("pack_moments", "muon_weight_dimension_numbers", "adam_weight_decay_mask"),
}


def kinds():
    """Each route, architecture and scale that this machine can run, as often as it is to be drawn."""
    archs = (
        [os.environ["XTRAIN_ARCH"]]
        if os.environ.get("XTRAIN_ARCH")
        else [*[CARD] * 4, "sm_80", "sm_86", "sm_89"]
    )
    if runnable := [arch for arch in archs if can_run(arch)]:
        settings = ("pallas", "small"), ("pallas", "large"), ("auto", "large")
        return [(route, arch, scale) for arch in runnable for route, scale in settings] + [
            ("xla", CARD, "large")
        ]
    settings = ("xla", "small"), ("interpret", "small"), ("lower_pallas", "small"), ("lower_auto", "huge")
    return [(route, arch, scale) for arch in archs for route, scale in settings]


def endless_cases():
    """The ops take turns."""
    seed, rng = SEED or "0", random.Random(SEED or "0")
    wanted = {op: [x for x in kinds() if re.search(ONLY or "", "/".join((op, *x)))] for op in CALLS}
    ops = [op for op in CALLS if wanted[op]]
    assert ops, (
        f"XTRAIN_RANDOM_ONLY={ONLY} matches no op/route/arch/scale, such as matmul/{'/'.join(kinds()[0])}"
    )
    return (Case(op, *rng.choice(wanted[op]), f"{seed}.{i}") for i in itertools.count() for op in ops)


def check(trial):
    try:
        trial.check()
    except Exception as error:
        error.add_note(f"{trial}\nTo run it again: {trial.case.command}")
        raise


def first_on_kernels(op, route, scale):
    trials = (Trial(Case(op, route, "sm_90", scale, f"{SEED or 0}.{i}")) for i in range(50))
    found = next((trial for trial in trials if trial.takes_kernels), None)
    assert found, f"None of 50 random calls of {op} takes a kernel."
    return found


def summary(outcomes, routes):
    """How each op's cases went, and then which kernels they reached."""
    each = (
        f"{op:38}{route:14}" + ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))
        for table in (outcomes, routes)
        for (op, route), counts in [(("", ""), {}), *sorted(table.items())]
    )
    return "\n".join(map(str.rstrip, each))


if CASE:

    def test_one_case():
        check(Trial(Case(*CASE.split("/", 4))))

elif SECONDS:

    @pytest.mark.timeout(0)
    def test_for_as_long_as_asked(capsys):
        end, failed = time.monotonic() + float(SECONDS), []
        outcomes, routes = (collections.defaultdict(collections.Counter) for _ in range(2))
        with capsys.disabled():
            for number, case in enumerate(endless_cases(), 1):
                print(f"\n{case}", end=" ", flush=True)  # first, in case it hangs or ends the process
                faulthandler.dump_traceback_later(SECONDS_TO_HANG, exit=True, file=sys.__stderr__)
                try:
                    check(trial := Trial(case))
                    outcome = "on kernels" if trial.has_kernel else "with no kernel"
                    for op, route in trial.routes:
                        routes[op, case.route][route] += 1
                except Exception:
                    outcome, report = "FAILED", traceback.format_exc(limit=-6)
                    print(f"\n{report}")
                    failed.append(case.command)
                    jax_patches.reset_interpreter()
                    if "CUDA_ERROR" in report:  # Every later launch would fail too.
                        end = 0
                finally:
                    faulthandler.cancel_dump_traceback_later()
                print(outcome, end="")
                outcomes[case.op, case.route][outcome] += 1
                if number % 50 == 0:
                    jax.clear_caches()  # No program recurs, and each holds memory.
                if time.monotonic() > end:
                    break
            print(f"\n{summary(outcomes, routes)}")
        if failed:
            pytest.fail("\n".join([f"{len(failed)} of {number} cases failed:", *failed]), pytrace=False)

else:

    @pytest.mark.parametrize("op", PUBLIC_OPS)
    def test_every_public_op_is_drawn_with_every_option(op):
        assert op in CALLS, f"Add a function called {op} to a module of tests/contract/random_calls."
        names, drawn = list(inspect.signature(getattr(xt, op)).parameters), set()
        for i in range(100):
            call = Trial(Case(op, "xla", CARD, "small", str(i))).call
            drawn |= {*call.options, *names[: len(call.args) * (call.function == op)]}
        assert set(names) - drawn - NOT_DRAWN == set()

    @pytest.mark.parametrize("op", CALLS)
    def test_on_xla(op):
        check(Trial(Case(op, "xla", CARD, "small", f"{SEED or 0}.0")))

    @pytest.mark.parametrize("op", ON_KERNELS)
    def test_on_kernels(op):
        check(first_on_kernels(op, KERNEL_ROUTE, "small"))

    @pytest.mark.parametrize("op", [op for op in CALLS if op not in ON_KERNELS])
    def test_the_others_would_take_kernels_on_hopper(op):
        first_on_kernels(op, "lower_auto", "large")

    @pytest.mark.lowering
    def test_a_huge_call_lowers():
        check(first_on_kernels("rms_norm", "lower_auto", "huge"))

    @pytest.mark.parametrize("error", [lambda y: y * 1.001, lambda y: y.at[-1].set(np.nan)])
    def test_an_error_is_found_and_its_case_named(error, monkeypatch):
        trials = (Trial(Case("silu_mul", "xla", CARD, "small", str(i))) for i in itertools.count())
        trial = next(x for x in trials if x.draw.dtype == "float32" and x.types[0].size)
        monkeypatch.setattr(xt, "silu_mul", lambda *args, right=xt.silu_mul: error(right(*args)))
        with pytest.raises(AssertionError, match=f"(?s)error is.*XTRAIN_RANDOM_CASE={trial.case} "):
            check(trial)
