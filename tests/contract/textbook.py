"""Each op as a textbook gives it, under the op's name and with its options. Nothing here is from xtrain_jax.

Options that only choose a precision or a chunk size are taken, and ignored.
"""

import inspect
import math

import jax
import jax.numpy as jnp


def matmul(a, b, *, transpose_a=False, transpose_b=False, precision=None, preferred_element_type=None):
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def rms_norm(x, weight, *, eps=1e-5, dtype=None):
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def add_rms_norm(x, residual, weight, **options):
    return rms_norm(x + residual, weight, **options), x + residual


def layer_norm(x, weight, bias=0, *, eps=1e-5, dtype=None):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias


def rope(x, positions, *, theta=10000.0, pairing="half", rotary_dim=None, offset=0, frequencies=None):
    """Each pair as a complex number."""
    if frequencies is None:
        half = (rotary_dim or x.shape[-1] - offset) // 2
        frequencies = theta ** (-jnp.arange(half) / half)
    turns = jnp.exp(1j * positions[..., None] * jnp.asarray(frequencies))
    return times_complex(x, turns, pairing, offset)


def times_complex(x, factors, pairing="half", offset=0):
    half = factors.shape[-1]
    before, part, after = jnp.split(x, [offset, offset + 2 * half], -1)
    real, imaginary = jnp.split(part, [half], -1) if pairing == "half" else (part[..., ::2], part[..., 1::2])
    rotated = (real + 1j * imaginary) * factors[..., None, :]
    pairs = jnp.stack([rotated.real, rotated.imag], -1 if pairing == "interleaved" else -2)
    return jnp.concatenate([before, pairs.reshape(part.shape).astype(x.dtype), after], -1)


def rope_qkv(qkv, positions, *, kv_heads, **options):
    heads = qkv.shape[-2] - 2 * kv_heads
    q, k, v = qkv[..., :heads, :], qkv[..., heads : heads + kv_heads, :], qkv[..., heads + kv_heads :, :]
    return rope(q, positions, **options), rope(k, positions, **options), v


def silu(x):
    return x / (1 + jnp.exp(-x))


def silu_mul(gate, up=None, residual=0):
    gate, up = jnp.split(gate, 2, -1) if up is None else (gate, up)
    return silu(gate) * up + residual


def linear(x, w, bias=0, *, residual=0, fp8=False):
    return (x @ w + bias).astype(jnp.result_type(x, w)) + residual


def normed(x, weight, *, norm="rms", norm_bias=0, norm_offset=0, eps=1e-5):
    if norm is None:
        return x
    gain = 1 if weight is None else weight + norm_offset
    return ((rms_norm if norm == "rms" else layer_norm)(x, gain, eps=eps) + norm_bias).astype(x.dtype)


def gated(activation, gate, up):
    return activation(gate, up) if "up" in inspect.signature(activation).parameters else activation(gate) * up


def norm_mlp(
    x,
    weight,
    gate_up,
    down,
    *,
    activation=silu,
    gate_up_bias=0,
    down_bias=0,
    residual=True,
    fp8=False,
    **norm,
):
    hidden = normed(x, weight, **norm) @ gate_up + gate_up_bias
    is_gated = gate_up.shape[1] == 2 * len(down)
    hidden = gated(activation, *jnp.split(hidden, 2, -1)) if is_gated else activation(hidden)
    return (x if residual is True else 0 if residual is False else residual) + hidden @ down + down_bias


def norm_qkv(x, weight, w, positions=None, *, heads, kv_heads, bias=0, rotations=None, fp8=False, **options):
    rotation = {name: options.pop(name) for name in ("theta", "rotary_dim", "frequencies") if name in options}
    gains = [options.pop(name, None) for name in ("q_norm", "k_norm")]
    qkv, count = normed(x, weight, **options) @ w + bias, heads + 2 * kv_heads
    *qk, v = jnp.split(qkv.reshape(*x.shape[:-1], count, w.shape[1] // count), [heads, heads + kv_heads], -2)
    if gains[0] is not None:
        norm = options | dict(norm="rms", norm_bias=0)
        qk = [normed(y, gain, **norm) for y, gain in zip(qk, gains, strict=True)]
    if rotations:
        qk = [times_complex(y, rotations[0] + 1j * rotations[1]) for y in qk]
    return (*(y if positions is None else rope(y, positions, **rotation) for y in qk), v), x


def accumulate_gradient(total, x, dy):
    return total + jnp.tensordot(x.astype(total.dtype), dy, [tuple(range(x.ndim - 1))] * 2)


def exact_in_int4(nibbles):
    """Weights that quantising loses nothing of: each group of 64 rows has one scale, and spans −8 to 7."""
    row, column = jnp.indices(nibbles.shape)
    nibbles = nibbles * (row % 64 > 1) + 15 * (row % 64 == 1)
    return (nibbles - 8) * (1 + (row // 64 + column) % 3) / 16


def embed(table, ids):
    chosen = jax.nn.one_hot(jnp.where(ids < 0, ids + len(table), ids), len(table), dtype=table.dtype)
    return jnp.einsum("...v,vd->...d", chosen, table)


def rows_add(x, rows, values):
    chosen = jax.nn.one_hot(jnp.where(rows < 0, rows + len(x), rows), len(x), dtype=values.dtype)
    return (x + jnp.tensordot(chosen, values, [tuple(range(rows.ndim))] * 2)).astype(x.dtype)


def attend(q, k, v, visible, query, *, scale=None, soft_cap=None, bias=0, mask=True, sinks=None, **options):
    """`visible` and the queries' positions broadcast to the scores, `[..., heads, queries, keys]`."""
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], axis=-2) for x in (k, v))
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k) * (scale or max(q.shape[-1], 1) ** -0.5)
    scores = (soft_cap * jnp.tanh(scores / soft_cap) if soft_cap else scores) + bias
    batch = jnp.arange(math.prod(q.shape[:-3])).reshape(*q.shape[:-3], 1, 1, 1)
    indices = batch, jnp.arange(q.shape[-2])[:, None, None], query, jnp.arange(k.shape[-3])
    if "score_mod" in options:
        scores = options["score_mod"](scores, *indices)
    if "mask_mod" in options:
        visible &= options["mask_mod"](*indices)
    weights = jnp.exp(jnp.where(visible & mask, scores, -jnp.inf))
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else jnp.exp(sinks)[:, None, None])
    divisor = jnp.where(total > 0, total, 1)
    weights = weights / divisor * options.get("dropout_mask", 1) / (1 - options.get("dropout", 0))
    out = jnp.einsum("...hqk,...khd->...qhd", weights, v)
    return out, jnp.where(total > 0, jnp.log(divisor), -jnp.inf)[..., 0].mT


def attention(
    q, k, v, *, is_causal=False, segment_ids=None, kv_lengths=None, window=None, return_lse=False, **options
):
    """Fewer or more queries than keys end at the last valid key."""
    queries, keys = q.shape[-3], k.shape[-3]
    lengths = keys if kv_lengths is None else kv_lengths[..., None, None, None]
    query, key = jnp.arange(queries)[:, None], jnp.arange(keys)
    age = query + (0 if queries == keys else lengths - queries) - key
    visible = (key < lengths) & ((age >= 0) | (not is_causal)) & (window is None or abs(age) < window)
    if segment_ids is not None:
        visible &= segment_ids[..., None, :, None] == segment_ids[..., None, None, :]
    out, lse = attend(q, k, v, visible, query, **options)
    return (out, lse) if return_lse else out


def decode_attention(
    q, k, v, keys, values, lengths, *, pages=None, window=None, ring=False, return_lse=False, **options
):
    """No two rows share a page."""

    def updated(cache, new):
        """The cache, and its rows as `[..., slots, kv_heads, dim]`."""
        rows = cache if pages is None else jax.lax.collapse(cache[:, pages].swapaxes(0, 1), 2, 4)
        rows = jnp.where((slot == place)[..., None], new[..., None, :], rows)
        if pages is None:
            return rows, rows.swapaxes(-2, -3)
        return cache.at[:, pages].set(rows.swapaxes(0, 1).reshape(cache[:, pages].shape)), rows.swapaxes(1, 2)

    slot = jnp.arange(keys.shape[-2] * (1 if pages is None else pages.shape[1]))
    lengths, slots = lengths[..., None, None], len(slot) if isinstance(ring, bool) else ring
    place = lengths % slots
    caches, rows = zip(updated(keys, k), updated(values, v), strict=True)
    visible = (slot <= lengths) & (slot < slots) & (window is None or lengths - slot < window)
    options |= {name: options[name][..., None, :] for name in ("bias", "mask") if name in options}
    out, lse = attend(q[..., None, :, :], *rows, visible[..., None, :], place[..., None], **options)
    return (out[..., 0, :, :], *caches, lse[..., 0, :])[: 3 + return_lse]


def widened(x):
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def gated_rms_norm(x, gate, weight, **options):
    return silu_mul(gate, rms_norm(x, weight, **options))


def token_by_token(step, tokens, state, segment_ids, lengths):
    """Runs `step(state, *token) -> (state, out)` along each row. A new id empties the state."""
    if lengths.ndim:
        return jax.vmap(token_by_token, (None, 0, 0, 0, 0))(step, tokens, state, segment_ids, lengths)

    def one(old, inputs):
        i, is_new, *token = inputs
        new, out = step(jnp.where(is_new & (i > 0), 0, old), *token)
        return jnp.where(i < lengths, new, old), jnp.where(i < lengths, out, 0)

    places = jnp.arange(len(segment_ids))
    return jax.lax.scan(one, state, (places, segment_ids != jnp.roll(segment_ids, 1), *tokens))[::-1]


def documents(shape, segment_ids, lengths):
    """By default, each row of `[..., seq]` is one whole document."""
    segment_ids = jnp.zeros(shape, int) if segment_ids is None else segment_ids
    return segment_ids, jnp.full(shape[:-1], shape[-1]) if lengths is None else lengths


def gated_delta_rule(
    q, k, v, g, beta, initial_state=None, segment_ids=None, lengths=None, normalize_qk=True, scale=None
):
    def step(state, q, k, v, g, beta):
        q, k = (x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) if normalize_qk else x for x in (q, k))
        q, k = (jnp.repeat(x, len(v) // len(x), 0) for x in (q, k))
        state = state * jnp.exp(g)[:, None, None]
        state += jnp.einsum("h,hk,hv->hkv", beta, k, v - jnp.einsum("hkv,hk->hv", state, k))
        return state, jnp.einsum("hkv,hk->hv", state, q) * (scale or max(k.shape[-1], 1) ** -0.5)

    if (state := initial_state) is None:
        state = jnp.zeros((*v.shape[:-3], v.shape[-2], k.shape[-1], v.shape[-1]), g.dtype)
    out, state = token_by_token(
        step, (q, k, v, g, beta), state, *documents(g.shape[:-1], segment_ids, lengths)
    )
    return out.astype(jnp.result_type(q, k, v)), state


def causal_conv(
    x,
    weight,
    bias=0,
    initial_state=None,
    segment_ids=None,
    lengths=None,
    *,
    activation=jax.nn.silu,
    split=None,
    dtype=None,
):
    def step(state, x):
        window = jnp.concatenate([state, x[None]])
        total = (window * weight).sum(0) + bias
        return window[1:], activation(total) if activation else total

    if (state := initial_state) is None:
        state = jnp.zeros((*x.shape[:-2], len(weight) - 1, x.shape[-1]), x.dtype)
    out, state = token_by_token(step, (x,), state, *documents(x.shape[:-1], segment_ids, lengths))
    return (out if split is None else jnp.split(out, split, -1)), state


def head_logits(x, table, transposed, soft_cap, bias=0):
    logits = widened(x @ (table if transposed else table.T)) + bias
    return soft_cap * jnp.tanh(logits / soft_cap) if soft_cap else logits


def reduced(losses, weights, reduction):
    total = jnp.broadcast_to(weights, losses.shape).sum() if reduction == "mean" else 1
    return losses * weights if reduction == "none" else (losses * weights).sum() / jnp.where(total, total, 1)


def linear_cross_entropy(
    x,
    table,
    labels,
    *,
    weights=1,
    reduction="mean",
    label_smoothing=0,
    z_loss=0,
    bias=0,
    ignore_index=-100,
    **head,
):
    logits = head_logits(x, table, head.get("transpose_table"), head.get("soft_cap"), bias)
    targets = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    targets = (1 - label_smoothing) * targets + label_smoothing / logits.shape[-1]
    losses = -(jax.nn.log_softmax(logits) * targets).sum(-1) + z_loss * jax.nn.logsumexp(logits, -1) ** 2
    return reduced(losses, weights * (labels != ignore_index), reduction)


def linear_kl_divergence(
    x, table, teacher_x, teacher_table, *, weights=1, reduction="mean", temperature=1, **heads
):
    student = head_logits(x, table, heads.get("transpose_table"), heads.get("soft_cap"))
    teacher = head_logits(
        teacher_x, teacher_table, heads.get("transpose_teacher_table"), heads.get("teacher_soft_cap")
    )
    log_q, log_p = (jax.nn.log_softmax(logits / temperature) for logits in (student, teacher))
    return reduced((jnp.exp(log_p) * (log_p - log_q)).sum(-1), weights, reduction)


def grouped_matmul(x, w, group_sizes, *, transpose_w=False, precision=None, preferred_element_type=None):
    row, ends = jnp.arange(math.prod(x.shape[:-1])).reshape(*x.shape[:-1], 1), jnp.cumsum(group_sizes)
    member = (row >= ends - group_sizes) & (row < ends)
    return jnp.einsum("...g,...k,gkn->...n", member.astype(x.dtype), x, w.mT if transpose_w else w)


def moe(
    x, ids, weights, w_gate, w_up, w_down, *, activation=jax.nn.silu, gate_bias=0, up_bias=0, down_bias=0
):
    """Every expert takes every token."""
    shares = (jax.nn.one_hot(ids, len(w_up), dtype=weights.dtype) * weights[..., None]).sum(-2)
    up = jnp.einsum("...d,edf->...ef", x, w_up) + up_bias
    if w_gate is None:
        hidden = activation(up)
    else:
        hidden = gated(activation, jnp.einsum("...d,edf->...ef", x, w_gate) + gate_bias, up)
    outputs = jnp.einsum("...ef,efd->...ed", hidden, w_down) + down_bias
    return jnp.einsum("...e,...ed->...d", shares, outputs).astype(hidden.dtype)


def global_norm(leaves):
    return jnp.sqrt(sum((widened(x) ** 2).sum() for x in leaves))


def clip_by_global_norm(leaves, max_norm, *, pre_scale=1):
    norm = pre_scale * global_norm(leaves)
    return tuple((x * pre_scale * jnp.minimum(1, max_norm / norm)).astype(x.dtype) for x in leaves), norm


def numerator(m, g, b1, step, nesterov):
    return b1 * m / (1 - b1 ** (step + 1)) + (1 - b1) * g / (1 - b1**step) if nesterov else m / (1 - b1**step)


def adamw(p, g, m, v, *, step, learning_rate, b1, b2, weight_decay, eps=1e-8, eps_root=0, nesterov=False):
    m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
    direction = numerator(m, g, b1, step, nesterov) / (jnp.sqrt(v / (1 - b2**step) + eps_root) + eps)
    return (p - learning_rate * (direction + weight_decay * p)).astype(p.dtype), m, v


def orthogonalize(x, *, ns_coeffs, ns_steps, preconditioning="frobenius", eps=1e-8):
    is_tall = x.shape[-2] > x.shape[-1]
    x = x.mT if is_tall else x
    (a, b, c), gram = ns_coeffs, x @ x.mT
    if preconditioning == "frobenius":
        x /= jnp.sqrt((x * x).sum((-2, -1), keepdims=True)) + eps
    elif preconditioning == "schatten":
        x /= (gram * gram).sum((-2, -1), keepdims=True) ** 0.25
    else:
        x /= jnp.sqrt(abs(gram).sum(-1, keepdims=True))
    for _ in range(ns_steps):
        cubed = x @ x.mT @ x
        x = a * x + b * cubed + c * x @ x.mT @ cubed
    return x.mT if is_tall else x


def muon(
    p,
    g,
    m,
    v,
    *,
    step,
    learning_rate,
    beta,
    weight_decay,
    nesterov,
    adaptive=False,
    consistent_rms=None,
    normuon_beta=None,
    **iteration,
):
    """For one matrix, `[inputs, outputs]`."""
    m, (inputs, outputs) = beta * m + (1 - beta) * g, p.shape
    u = numerator(m, g, beta, step, nesterov)
    direction = orthogonalize(u, **iteration)
    direction *= (direction * u).sum() if adaptive else 1
    if normuon_beta:
        v = normuon_beta * v + (1 - normuon_beta) * (direction**2).mean(0)
        divided = direction / jnp.sqrt(v)
        direction = divided * jnp.linalg.norm(direction) / jnp.linalg.norm(divided)
    scale = (
        consistent_rms * max(inputs, outputs) ** 0.5 if consistent_rms else max(1, outputs / inputs) ** 0.5
    )
    return p - learning_rate * (scale * direction + weight_decay * p), m, v
