"""Our weights as the named tensors of a Hugging Face checkpoint, and back.

There a matrix is `[out, in]`, and the projections that we fuse and the experts that we stack are separate.
A quantised matrix is stored in the same orientation as `.codes` and `.scales`, in a form that does not depend
on any kernel's layout.
"""

import dataclasses
import functools
import json
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.hf.shards import NamedTensor, StoredTensor
from xtrain_jax.models.params import MATRICES, Params, abstract_params
from xtrain_jax.weights.protocol import Weight
from xtrain_jax.weights.quantized import QuantizedArray

FLOATS = ("BF16", "F16", "F32", "F64")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_MODULES = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "q_norm": ["self_attn.q_norm"],
    "k_norm": ["self_attn.k_norm"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
_OUTSIDE_LAYERS = {"embedding": EMBEDDING, "final_norm": "model.norm.weight", "head": HEAD}


@dataclasses.dataclass(frozen=True)
class WeightMapping:
    """The tensors that one of our weights concatenates by rows or stacks, and whether it transposes them."""

    shapes: dict[str, tuple[int, ...]]
    transposed: bool
    stacked: bool = False

    def unstacked(self) -> list["WeightMapping"]:
        return [WeightMapping({name: shape}, self.transposed) for name, shape in self.shapes.items()]


def _mappings(config: ModelConfig, *, has_head: bool) -> Params:
    """A `WeightMapping` in the place of each weight. A tied model may have a quantised head."""
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    splits = {"qkv": [queries, keys, keys], "gate_up": [config.mlp_width] * 2}

    def mapping(path: Any, weight: jax.ShapeDtypeStruct) -> WeightMapping:
        field = path[-1].name
        if field in _OUTSIDE_LAYERS:
            return WeightMapping({_OUTSIDE_LAYERS[field]: weight.shape}, False)
        if field == "router":
            return WeightMapping({f"model.layers.{path[1].idx}.mlp.gate.weight": weight.shape[::-1]}, True)
        if weight.ndim == 3:
            count, k, n = weight.shape
            names = (f"model.layers.{path[1].idx}.mlp.experts.{i}.{field}_proj.weight" for i in range(count))
            return WeightMapping(dict.fromkeys(names, (n, k)), True, stacked=True)
        stem, (rows, *columns) = field.removesuffix("_bias"), weight.shape[::-1]
        kind = "weight" if stem == field else "bias"
        names = (f"model.layers.{path[1].idx}.{module}.{kind}" for module in _MODULES[stem])
        shapes = ((size, *columns) for size in splits.get(stem, [rows]))
        return WeightMapping(dict(zip(names, shapes, strict=True)), field in MATRICES)

    shapes = abstract_params(dataclasses.replace(config, tied_head=False) if has_head else config)
    return jax.tree.map_with_path(mapping, shapes)


def _quantized_names(name: str) -> tuple[str, str]:
    module = name.removesuffix(".weight")
    return f"{module}.codes", f"{module}.scales"


def _codes(integers: np.ndarray, bits: int) -> np.ndarray:
    """int8 as it is. int4 plus 8 and two to a byte, the even column in the low nibble."""
    if bits == 8:
        return integers
    nibbles = np.pad(integers + 8, [(0, 0), (0, integers.shape[1] % 2)]).astype(np.uint8)
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def _split(mapping: WeightMapping, weight: Weight) -> Iterator[NamedTensor]:
    if mapping.stacked:
        stack = jax.device_get(weight)
        for i, matrix in enumerate(mapping.unstacked()):
            yield from _split(matrix, jax.tree.map(operator.itemgetter(i), stack))
        return
    boundaries = np.cumsum([shape[0] for shape in mapping.shapes.values()])[:-1]
    if not isinstance(weight, QuantizedArray):
        rows = np.asarray(weight).T if mapping.transposed else np.asarray(weight)
        yield from map(NamedTensor, mapping.shapes, np.split(rows, boundaries))
        return
    metadata = json.dumps({"bits": weight.bits, "group_size": weight.group_size})
    codes = np.split(_codes(np.asarray(weight.integers()).T, weight.bits), boundaries)
    scales = np.split(np.asarray(weight.scales).T[: weight.shape[1]], boundaries)
    for name, *parts in zip(mapping.shapes, codes, scales, strict=True):
        yield from map(NamedTensor, _quantized_names(name), parts, (metadata, None))


def to_tensors(config: ModelConfig, params: Params) -> Iterator[NamedTensor]:
    """The tensors of weights that are plain or quantised, copied to the host one at a time."""
    mappings, tree = jax.tree.flatten(_mappings(config, has_head=params.head is not None))
    for mapping, weight in zip(mappings, tree.flatten_up_to(params), strict=True):
        yield from _split(mapping, weight)


def _quantization(codes: StoredTensor) -> tuple[int, int | None]:
    try:
        metadata = json.loads(codes.metadata or "")
    except ValueError:
        metadata = None
    match metadata:
        case {"bits": 4 | 8 as bits, "group_size": int() | None as size} if size is None or size > 0:
            return int(bits), size
    raise ValueError(f"{codes.path} does not say how {codes.name} is quantised. Save the model again.")


class _WeightReader:
    """Checks each weight's tensors and removes them from `unused`, which should end up empty."""

    def __init__(self, source: str, entries: dict[str, StoredTensor]) -> None:
        self.source, self.unused = source, dict(entries)

    def take(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str]) -> StoredTensor:
        if (entry := self.unused.pop(name, None)) is None:
            hint = "If the head is tied, set tie_word_embeddings" if name == HEAD else "Download it again"
            if wrapped := [other for other in self.unused if other.endswith(f".{name}")]:
                hint = f"It has {wrapped[0]}: save the model without what wraps it"
            raise ValueError(f"{self.source} has no tensor {name}, which its config.json calls for. {hint}.")
        if entry.shape != shape:
            raise ValueError(
                f"{entry.path}: {entry.name} is {list(entry.shape)}, but by config.json it is {list(shape)}. "
                "Use the config.json that came with these weights."
            )
        if entry.dtype not in dtypes:
            raise ValueError(
                f"{entry.path}: {entry.name} is {entry.dtype}, not {' or '.join(dtypes)}. "
                "Use a model that no other library has quantised."
            )
        return entry

    def unstack_experts(self, config: ModelConfig) -> None:
        """A state dict of transformers 5 has a layer's experts in two tensors, with gate above up."""
        for layer in range(config.layers):
            stem, experts = f"model.layers.{layer}.mlp.experts", config.experts_of(layer)
            if experts is None or f"{stem}.gate_up_proj" not in self.unused:
                continue
            count, f, d = experts.count, experts.mlp_width, config.width
            gate_up = self.take(f"{stem}.gate_up_proj", (count, 2 * f, d), FLOATS)._replace(shape=(f, d))
            down = self.take(f"{stem}.down_proj", (count, d, f), FLOATS)._replace(shape=(d, f))
            for i in range(count):
                self.unused[f"{stem}.{i}.gate_proj.weight"] = gate_up._replace(part=(i, slice(f)))
                self.unused[f"{stem}.{i}.up_proj.weight"] = gate_up._replace(part=(i, slice(f, 2 * f)))
                self.unused[f"{stem}.{i}.down_proj.weight"] = down._replace(part=(i,))

    def plan(self, mapping: WeightMapping, dtype: DTypeLike) -> Callable[[], Weight]:
        """A function that reads the mapping's weight."""
        if mapping.stacked:
            reads = [self.plan(matrix, dtype) for matrix in mapping.unstacked()]
            return functools.partial(_read_stack, reads, self.source)
        first = next(iter(mapping.shapes))
        codes = self.unused.get(_quantized_names(first)[0]) if mapping.transposed or first == HEAD else None
        if codes is None:
            parts = [self.take(name, shape, FLOATS) for name, shape in mapping.shapes.items()]
            return lambda: _concatenated([part.read() for part in parts], mapping.transposed, dtype)

        (bits, group_size), k, pairs = _quantization(codes), mapping.shapes[first][1], []
        for name, (n, _) in mapping.shapes.items():
            shapes = (n, -(-k * bits // 8)), (n, -(-k // (group_size or k)))
            dtypes = ["U8" if bits == 4 else "I8"], ["F32"]
            pairs.append(list(map(self.take, _quantized_names(name), shapes, dtypes)))
        return functools.partial(_read_quantized, pairs, bits, group_size, k)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _concatenated(parts: Sequence[jax.Array], transposed: bool, dtype: DTypeLike) -> jax.Array:
    rows = jnp.concatenate([part.astype(dtype) for part in parts])
    return rows.T if transposed else rows


def _read_quantized(pairs: list[list[StoredTensor]], bits: int, group_size: int | None, k: int) -> Weight:
    codes, scales = (np.concatenate([part.read() for part in parts]) for parts in zip(*pairs, strict=True))
    if bits == 4:  # the inverse of `_codes`
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)[:, :k].astype(np.int8) - 8
    return QuantizedArray.from_integers(codes.T, scales.T, bits=bits, group_size=group_size)


def _read_stack(reads: Sequence[Callable[[], Weight]], source: str) -> Weight:
    matrices = [read() for read in reads]
    if len({(jax.tree.structure(w), getattr(w, "bits", None)) for w in matrices}) > 1:
        raise ValueError(f"{source} has a layer whose experts are not quantised alike. Save the model again.")
    return jax.tree.map(lambda *parts: jnp.stack(parts), *matrices)


def _canonical(config: ModelConfig, entries: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Without the RoPE frequencies of old checkpoints, and with a tied table under the embedding's name."""
    if EMBEDDING.removeprefix("model.") in entries:  # A model that was saved without its head has no prefix.
        entries = {name if name == HEAD else f"model.{name}": entry for name, entry in entries.items()}
    entries = {name: entry for name, entry in entries.items() if not name.endswith("rotary_emb.inv_freq")}
    if config.tied_head and (head := entries.pop(HEAD, None)):
        table = entries.setdefault(EMBEDDING, head)
        if table is not head and not np.array_equal(table.read(), head.read()):
            raise ValueError(
                f"{head.path}: {HEAD} differs from {EMBEDDING}, though config.json ties them. "
                "Set tie_word_embeddings to false to use both."
            )
    return entries


def from_tensors(
    config: ModelConfig, entries: dict[str, StoredTensor], source: str, dtype: DTypeLike
) -> Params:
    """Checks every tensor's header, and then reads the weights one at a time."""
    reader = _WeightReader(source, _canonical(config, entries))
    reader.unstack_experts(config)
    mappings = _mappings(config, has_head=_quantized_names(HEAD)[0] in entries)
    reads = jax.tree.map(lambda mapping: reader.plan(mapping, dtype), mappings)
    for entry in reader.unused.values():
        raise ValueError(
            f"{entry.path} holds {entry.name}, which has no place in the model that config.json describes. "
            "Use the config.json that came with these weights."
        )
    # Waiting for each weight keeps the host's copies from queueing up behind the device.
    return jax.tree.map(lambda read: jax.block_until_ready(read()), reads)
