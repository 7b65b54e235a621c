"""Mask functions that compute in dtypes which a kernel or another thread does not hold as they are."""

import jax.numpy as jnp
import numpy as np

import xtrain_jax as xt

SEQ = 100


def assert_sees(mask_mod, visible):
    """With equal scores and one-hot values, the output is positive at the keys that a query sees."""
    v = jnp.eye(SEQ, dtype=jnp.bfloat16)[None, :, None]
    np.testing.assert_array_equal(xt.attention(0 * v, v, v, mask_mod=mask_mod)[0, :, 0] > 0, visible)


def test_a_table_of_booleans_combines_with_other_masks(route):
    table, kinds = jnp.asarray(np.random.default_rng(0).random((5, 5)) < 0.5), jnp.arange(SEQ) % 5
    visible = np.tril(~table[kinds][:, kinds])
    assert_sees(lambda batch, head, query, key: ~table[kinds[query], kinds[key]] & (query >= key), visible)


def test_a_static_mask_may_compute_in_64_bits(route, x64):
    def causal(batch, head, query, key):
        return jnp.int64(query) << 33 >= jnp.int64(key) * 2**33

    assert_sees(causal, np.tri(SEQ, dtype=bool))
