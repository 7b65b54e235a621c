"""Random calls of the row-wise ops and the scatters."""

from tests.contract.random_calls.draw import VOCABULARIES, call


def rows_and_width(draw):
    """Some rows are wider than a block holds."""
    return *draw.rows(40), draw.one_of(draw.width(small=600), draw.size(600, 2**17))


def norm(name, draw, *, arrays=1, vectors=1):
    shape = rows_and_width(draw)
    rows = (draw.normal(*shape, mean=draw.one_of(0, 1)) for _ in range(arrays))
    gains = (draw.vector(shape[-1], mean=1.0) for _ in range(vectors))
    return call(name, *rows, *gains, eps=draw.maybe(0.1), dtype=draw.maybe(draw.dtype, 0.5))


def rms_norm(draw):
    return norm("rms_norm", draw)


def add_rms_norm(draw):
    return norm("add_rms_norm", draw, arrays=2)


def gated_rms_norm(draw):
    return norm("gated_rms_norm", draw, arrays=2)


def layer_norm(draw):
    return norm("layer_norm", draw, vectors=draw.randint(1, 2))


def rotation(name, draw, heads, **options):
    rows, pairs = draw.rows(20) or (1,), draw.head_size(2) // 2 or 1
    before, after = (draw.maybe(draw.size(64, 128), 0.25) or 0 for _ in range(2))
    frequencies = draw.maybe(draw.frequencies(pairs), 0.25)
    return call(
        name,
        draw.normal(*rows, heads, before + 2 * pairs + after),
        draw.integers(*draw.broadcast(*rows[-draw.randint(1, 3) :]), below=draw.one_of(100, 5000)),
        theta=None if frequencies else draw.maybe(5e5),
        frequencies=frequencies,
        pairing=draw.maybe(draw.one_of("interleaved", "interleaved_to_half"), 0.5),
        rotary_dim=2 * pairs if after and not frequencies else None,
        offset=before,
        **options,
    )


def rope(draw):
    return rotation("rope", draw, draw.size(4, 128))


def rope_qkv(draw):
    heads, kv_heads = draw.heads()
    return rotation("rope_qkv", draw, heads + 2 * kv_heads, kv_heads=kv_heads)


def silu_mul(draw):
    *rows, d = rows_and_width(draw)
    if draw.chance(0.4):
        return call("silu_mul", draw.normal(*rows, 2 * d))
    return call("silu_mul", *(draw.normal(*rows, d) for _ in range(draw.randint(2, 3))))


def table_and_rows(draw):
    rows, count = draw.rows(70, 2**17), draw.size(200, 2**18, real=VOCABULARIES, least=1)
    draw.budget(*rows, count)
    table = draw.normal(count, draw.width(small=300))
    draw.budget(*rows, table.shape[1])
    return table, rows, count


def embed(draw):
    table, rows, count = table_and_rows(draw)
    return call("embed", table, draw.integers(*rows, low=draw.one_of(0, -count), below=count))


def rows_add(draw):
    table, rows, count = table_and_rows(draw)
    ids = draw.integers(*rows, low=draw.one_of(0, -count - 2), below=count + draw.one_of(0, 2))
    values = draw.normal(*rows, table.shape[1], dtype=draw.one_of(draw.dtype, draw.wide))
    return call("rows_add", table, ids, values)
