"""A function under test, reduced to one from a list of float arrays to a list of float arrays."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

type Weights = Any | Callable[[tuple[int, ...]], Any]


def _is_float(x: Any) -> bool:
    return isinstance(x, float) or (hasattr(x, "shape") and jnp.issubdtype(x.dtype, jnp.floating))


def _refuse_complex(name: str, x: Any) -> None:
    if isinstance(x, complex) or (isinstance(x, jax.Array | np.ndarray) and jnp.iscomplexobj(x)):
        raise TypeError(f"{name} is complex, which the checks do not take. Use its real and imaginary parts.")


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        parameters = []
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return named[:count] + [f"args[{i}]" for i in range(len(named), count)]


def coefficients(rng: np.random.Generator, size: int | tuple[int, ...]) -> np.ndarray:
    """Random, of either sign, and of magnitude 0.5 to 1.5, so that no entry's error is hidden."""
    uniform = rng.uniform(-1, 1, size)
    return uniform + np.copysign(0.5, uniform)


class Subject:
    """`function` of the float leaves of `args`. All other leaves are held fixed.

    Attributes:
      inputs: those leaves, on the host, where float64 stays float64.
      names: how a report refers to each.
      on_each: the outputs for each of a batch of inputs.
      pull_back: from inputs and a cotangent for each output, the gradients.
    """

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        leaves, self._structure = jax.tree.flatten_with_path(tuple(args))
        parameters = _parameter_names(function, len(args))
        names = [parameters[path[0].idx] + jax.tree_util.keystr(path[1:]) for path, _ in leaves]
        self._leaves = [leaf for _, leaf in leaves]
        for name, leaf in zip(names, self._leaves, strict=True):
            _refuse_complex(name, leaf)

        self._perturbed = [i for i, leaf in enumerate(self._leaves) if _is_float(leaf)]
        self.names = [names[i] for i in self._perturbed]
        floats = (self._leaves[i] for i in self._perturbed)
        self.inputs = [np.asarray(jnp.asarray(x) if type(x) is float else x) for x in floats]
        if not any(x.size for x in self.inputs):
            raise ValueError("args hold no floats, so there is no gradient. Pass float arrays, or 1.0 for 1.")

        def flat(inputs: Sequence[jax.Array]) -> list[jax.Array]:
            fixed = [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in self._leaves]
            outputs = jax.tree.leaves(function(*self.arguments(inputs, fixed)))
            for output in outputs:
                _refuse_complex("the function's result", output)
            if not any(_is_float(y) and np.size(y) for y in outputs):
                raise ValueError("The function returns no floats, so there is no gradient to check.")
            return [jnp.asarray(y) for y in outputs if _is_float(y)]

        self._function = jax.jit(flat)
        # A loop on the device and not `vmap`, which would test the function's batching rule in its place.
        self.on_each = jax.jit(lambda batch: lax.map(self._function, batch))
        self.pull_back = jax.jit(lambda inputs, cotangents: jax.vjp(self._function, inputs)[1](cotangents)[0])

    def arguments(self, inputs: Sequence[Any], others: Sequence[Any] | None = None) -> tuple[Any, ...]:
        """`args`, with `inputs` for its float leaves, and for the rest `others` or None."""
        moved = dict(zip(self._perturbed, inputs, strict=True))
        leaves = others or [None] * len(self._leaves)
        return self._structure.unflatten(moved.get(i, x) for i, x in enumerate(leaves))

    def in_its_precision(self) -> contextlib.AbstractContextManager[None]:
        """Turns on x64 if an input is float64, which JAX would otherwise round silently."""
        return jax.enable_x64(jax.enable_x64.value or any(x.dtype == np.float64 for x in self.inputs))

    def output_weights(self, weights: Weights, rng: np.random.Generator) -> list[np.ndarray]:
        """The coefficient of each entry of each output in the scalar that is differentiated, in its dtype."""
        run = self._function  # A function that cannot be traced must be run for its outputs' types.
        outputs = run(self.inputs) if jax.config.jax_disable_jit else jax.eval_shape(run, self.inputs)
        shapes = [y.shape for y in outputs]
        if weights is None:
            weights = [1.0] if shapes == [()] else [coefficients(rng, shape) for shape in shapes]
        values: Any = list(map(weights, shapes)) if callable(weights) else jax.tree.leaves(weights)
        if (given := [np.shape(w) for w in values]) != shapes:
            raise ValueError(
                f"weights must have the shapes of the function's float results, {shapes}; got {given}."
            )
        return [np.asarray(w, y.dtype) for w, y in zip(values, outputs, strict=True)]
