"""The check that every inline block is assembled does notice one that no program reaches."""

import importlib

import jax
import pytest

import xtrain_jax as xt
from tests.support import reach

SOURCE = '''
from pallas_kernels import target as renamed
from pallas_kernels.primitives.ptx import asm, inline as block


def copy(x, extra):
    """Docstrings are not PTX; jax.numpy is no opcode."""

    def body(x_gmem, out_gmem):
        @block()
        def fence():
            asm(*["membar.gl;"])
            if extra:
                asm(f"@{'p'} bar.sync {0};")  # unreached

        @block()  # unreached, since it is defined but not called
        def unused():
            pass

        fence()
        out_gmem[...] = x_gmem[...]

    if extra:
        renamed.launch(body, name="other", out_type=x)  # unreached
    return renamed.launch(body, **dict(name="copy", out_type=x))
'''


@pytest.mark.lowering
def test_only_what_was_lowered_counts_as_reached(tmp_path, monkeypatch):
    (tmp_path / "example_kernel.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    module, x = importlib.import_module("example_kernel"), jax.ShapeDtypeStruct((128,), "float32")
    with reach.recording([module]) as reached:
        xt.testing.lower_for_hopper(module.copy(x, extra=False), x)
    unreached = sorted(site.line for site in set(reach.sites(module)) - reached)
    assert unreached == [i for i, line in enumerate(SOURCE.splitlines(), 1) if "# unreached" in line]
    assert set(reach.opcodes(module)) == {"membar.gl", "bar.sync"}
