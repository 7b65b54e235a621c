"""A functional training toolkit for JAX, on Pallas kernels for NVIDIA Hopper."""

from xtrain_jax import testing as testing
from xtrain_jax.models.config import ModelConfig as ModelConfig
from xtrain_jax.models.params import init_params as init_params
from xtrain_jax.models.transformer import forward as forward
from xtrain_jax.ops.attention import attention as attention
from xtrain_jax.ops.explain import explain as explain
from xtrain_jax.ops.linear_cross_entropy import linear_cross_entropy as linear_cross_entropy
from xtrain_jax.ops.matmul import matmul as matmul
from xtrain_jax.ops.norm import add_rms_norm as add_rms_norm
from xtrain_jax.ops.norm import layer_norm as layer_norm
from xtrain_jax.ops.norm import rms_norm as rms_norm
from xtrain_jax.ops.rope import rope as rope
from xtrain_jax.ops.rope import rope_qkv as rope_qkv
from xtrain_jax.ops.routing import implementation as implementation
from xtrain_jax.ops.rows_add import embed as embed
from xtrain_jax.ops.rows_add import rows_add as rows_add
from xtrain_jax.ops.silu_mul import silu_mul as silu_mul
from xtrain_jax.optim.adamw import AdamWState as AdamWState
from xtrain_jax.optim.adamw import adamw as adamw
from xtrain_jax.optim.clipping import clip_by_global_norm as clip_by_global_norm
from xtrain_jax.optim.clipping import global_norm as global_norm
