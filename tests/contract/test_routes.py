"""Every op is routed honestly, refuses bad shapes by name, and compiles for the GPUs that it claims."""

import collections
import functools
import re

import jax
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from pallas_kernels.attention.sm80.backward import widest_head
from pallas_kernels.attention.tiles import WIDTHS
from tests.contract.entry import RAGGED, axis_name
from tests.contract.oracle import values_and_gradients
from tests.contract.table import ANY_DTYPE, OPS, WITH_KERNELS, on_each_route
from tests.support.programs import PROGRAMS, Program, attention

REAL = {"...": (4, 512), "d": 4096, "f": 1024, "v": 32000, "s": 128, "t": 128, "h": 8, "e": 64}
TENSOR_CORES = {op.name for op in OPS if op.tensor_cores}


def types(op, dtype, sizes):
    """The arguments and cotangents of `values_and_gradients`, as types alone."""
    args = [jax.ShapeDtypeStruct(arg.shape(sizes), arg.dtype(dtype)) for arg in op.args]
    with jax.numpy_rank_promotion("allow"):
        return args, jax.eval_shape(op.textbook, *args)


def routes(op, gpu, dtype="bfloat16"):
    """How many calls take each route under `auto`: in the forward pass, and in both passes."""
    args, cotangents = types(op, dtype, REAL)
    with target.assume(gpu):
        passes = (
            xt.explain(op.function, *args),
            xt.explain(values_and_gradients(op.function), args, cotangents),
        )
    return [collections.Counter(e.route for e in entries for _ in range(e.calls)) for entries in passes]


@pytest.mark.parametrize("op", WITH_KERNELS)
def test_on_hopper_auto_means_kernels_in_both_passes(op):
    for dtype in ["bfloat16", "float16"] + ["float32"] * (op in ANY_DTYPE):
        forward, both = routes(op, target.H100, dtype)
        # The norm is a kernel, but XLA fuses the scaling of a tree into whatever reads it.
        assert set(forward) == {"pallas", *["xla"] * (op.name == "clip_by_global_norm")}
        assert set(both) == {"pallas", *["xla"] * op.name.endswith("global_norm")}
        assert (both.total() > forward.total()) == (op.kernels == "both")


@pytest.mark.parametrize("op", WITH_KERNELS)
def test_other_gpus_get_every_kernel_that_is_not_hoppers_alone(op):
    for arch in ("sm_80", "sm_120"):
        with target.assume(target.named(arch)):
            entries = xt.explain(values_and_gradients(op.function), *types(op, "bfloat16", REAL))
        kernels = {entry.op.split()[0] for entry in entries if entry.route == "pallas"}
        assert not kernels & TENSOR_CORES if op.tensor_cores else kernels
    assert set(routes(op, target.Target((7, 5), num_sms=40))[1]) == {"xla"}


@pytest.mark.parametrize("op", [op for op in OPS if not op.has_kernels])
def test_an_op_with_no_kernel_says_so_on_hopper(op):
    args, cotangents = types(op, "bfloat16", REAL)
    with target.assume(target.H100):
        entries = xt.explain(values_and_gradients(op.function), args, cotangents)
        assert {(e.route, e.reason) for e in entries} == {("xla", "it has no kernel")}
        with xt.implementation("pallas"), pytest.raises(ValueError, match="it has no kernel"):
            jax.eval_shape(op.function, *args)


@pytest.mark.parametrize("op", OPS)
def test_the_cpu_gets_xla_and_a_demand_for_kernels_raises(op):
    with jax.default_device(jax.devices("cpu")[0]):
        assert {entry.route for entry in xt.explain(op.function, *op.draw())} == {"xla"}
        with xt.implementation("pallas"), pytest.raises(ValueError, match="no NVIDIA GPU"):
            op.function(*op.draw())


def mismatches(op):
    """Each argument that shares an axis with an earlier one, and the sizes at which it no longer fits."""
    seen = set()
    for i, arg in enumerate(op.args):
        own = [axis_name(axis) for axis in arg.axes.split()]
        if shared := [axis for axis in own if axis in seen]:
            yield i, RAGGED | {shared[0]: (7, 7) if shared[0] == "..." else 7}
        seen.update(own)


@on_each_route(lambda op: any(mismatches(op)), always=True)
def test_a_shape_that_does_not_fit_is_named_at_trace_time(op, route):
    for i, sizes in mismatches(op):
        args, _ = types(op, "float32", RAGGED)
        args[i] = args[i].update(shape=op.args[i].shape(sizes))
        with pytest.raises(ValueError, match=rf"\b{op.args[i].name}\b") as error:
            jax.eval_shape(op.function, *args)
        assert ", ".join(map(str, args[i].shape)) in str(error.value)


@pytest.mark.lowering
@pytest.mark.parametrize("op", WITH_KERNELS)
def test_layers_past_2_to_the_31_elements_lower_and_share_their_kernels(op):
    layer = types(op, "bfloat16", REAL | {"...": (op.rows_past_2_to_the_31(REAL),)})
    step = values_and_gradients(op.function)
    lowered = xt.testing.lower_for_hopper(
        lambda *layers: [step(*each) for each in layers], layer, layer, layer
    )
    kernels = collections.Counter(re.findall(r'kernel_hash = "((?:[^"\\]|\\.)*)"', lowered.as_text()))
    assert kernels and max(kernels.values()) < 3


@pytest.mark.lowering
@pytest.mark.parametrize("op", ANY_DTYPE)
def test_ragged_shapes_lower_in_the_widest_dtype(op, x64):
    with xt.implementation("pallas"):
        xt.testing.lower_for_hopper(
            values_and_gradients(op.function), *types(op, op.widest("pallas"), RAGGED)
        )


@pytest.mark.lowering
@pytest.mark.parametrize("op", WITH_KERNELS)
def test_kernels_lower_under_shard_map(op):
    """The tests of sharded values run on the newest JAX only, and the oldest types shards differently."""
    inputs = types(op, "bfloat16", REAL | {"s": 2})
    step = values_and_gradients(op.function)

    def varying(*inputs):
        results = step(*jax.lax.pcast(inputs, "data", to="varying"))
        return jax.tree.map(lambda y: y[None], results)

    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh), xt.implementation("pallas"):
        xt.testing.lower_for_hopper(
            jax.shard_map(varying, in_specs=jax.P(), out_specs=jax.P("data")), *inputs
        )


# The families of kernels that other GPUs run, and that no entry of the table launches there.
FURTHER_PROGRAMS = (
    "attention_programmed",
    "skinny_int4",
    "sm80_skinny_int8",
    "delta_rule_step",
    "muon_momentum",
)
KERNELS_OF_OTHER_GPUS = {
    *("attention", "attention_backward_preprocess", "attention_backward", "attention_operand_gradient"),
    *("decode_attention", "skinny_matmul", "grouped_gemm_sm80", "grouped_gemm_dw_sm80", "loss_exp_pass"),
    *("norm", "norm_backward", "rope", "silu_mul", "silu_mul_backward", "embed", "sort_tiles", "rows_add"),
    *("causal_conv", "causal_conv_backward", "gated_delta_rule_step"),
    *("global_norm", "adamw", "adamw_8bit", "muon_momentum"),
}


@pytest.mark.ptxas
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"])
def test_kernels_compile_for_other_gpus_with_no_spills(arch):
    """All in one program, since each compilation is a new process. Lowering checks the shared memory."""
    ops = [op for op in WITH_KERNELS if not (op.tensor_cores or op.name.startswith(("attention", "adamw")))]
    widths = [x for x in WIDTHS if x <= widest_head(target.named(arch))]
    programs = [
        *(Program(values_and_gradients(op.function), types(op, "bfloat16", REAL | {"s": 2})) for op in ops),
        *(attention(2048, 2048, width, heads=32, kv_heads=16, is_causal=True) for width in widths),
        *(PROGRAMS[name]() for name in FURTHER_PROGRAMS),
    ]
    adamw = PROGRAMS["multi_tensor_8bit"]()

    @functools.partial(jax.jit, donate_argnums=(0, 2))  # Or AdamW would be left to XLA.
    def everything(params, grads, state, inputs):
        updated = adamw.function(params, grads, state)
        return updated, [program.function(*args) for program, args in zip(programs, inputs, strict=True)]

    report = xt.testing.compile_for_hopper(everything, *adamw.args, [x.args for x in programs], arch=arch)
    assert [(kernel.name, kernel.spill_store_bytes) for kernel in report if kernel.spill_store_bytes] == []
    assert {kernel.name for kernel in report} >= KERNELS_OF_OTHER_GPUS
    assert sum(kernel.name == "attention_backward" for kernel in report) == len(widths) + 1
    assert all(f"for '{arch}" in kernel.log for kernel in report)
