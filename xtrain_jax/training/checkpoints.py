"""Checkpoints, which Orbax writes in the background and renames into place when they are whole.

One holds a flat dictionary of whole arrays, named by their paths in the `State`. So it depends neither on
the devices that wrote it nor on the classes that hold the state.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from xtrain_jax.models.files import first_line
from xtrain_jax.optim.adamw import AdamWState
from xtrain_jax.training.step import State, map_adamw_states

FORMAT = 1


def check_format(found: Any, where: Path) -> None:
    if found != FORMAT:
        raise ValueError(
            f"{where} has format {found}, and this version reads format {FORMAT}. Upgrade xtrain-jax."
        )


def saved_steps(folder: Path) -> list[int]:
    """The steps of the whole checkpoints in `folder`, oldest first."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def _without_copies(state: State) -> State:
    return map_adamw_states(lambda moments: moments._replace(compute_params=None), state)


def arrays(state: State) -> dict[str, Any]:
    """What is saved. The weights' copy in the compute dtype is left out, since a cast gives it again."""
    leaves = jax.tree.leaves_with_path(_without_copies(state))
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def _from_arrays(saved: dict[str, jax.Array], like: State) -> State:
    state = jax.tree.structure(_without_copies(like)).unflatten(saved[name] for name in arrays(like))
    params = dict(jax.tree.leaves_with_path(state.params))

    def with_copy(moments: AdamWState, model: AdamWState) -> AdamWState:
        types = model.compute_params
        copy = jax.tree.map_with_path(lambda path, x: params[path].astype(x.dtype, copy=True), types)
        return moments._replace(compute_params=copy)

    return map_adamw_states(with_copy, state, like)


def _cause(error: BaseException) -> str:
    """The operating system's words, out of the pages that TensorStore wraps them in."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    found = re.search(r"os_error_code='(\d+)'", str(error))
    return os.strerror(int(found[1])) if found else first_line(error)[:200]


class Checkpoints(contextlib.AbstractContextManager):
    """A folder that keeps the latest two checkpoints, each in `STEP/`. All processes must use it alike."""

    def __init__(self, folder: Path) -> None:
        import orbax.checkpoint as ocp  # It takes a second, which a refused command need not wait for.

        self._folder, self._saving = folder, None
        # Made in the background, a folder that cannot be made would show only as a timeout.
        options = ocp.AsyncOptions(create_directories_asynchronously=False)
        self._orbax = ocp.StandardCheckpointer(async_options=options)

    def _path(self, step: int) -> Path:
        return self._folder.absolute() / str(step)

    def _remove(self, *, keep: list[int]) -> None:
        """Removes all else, the remains of unfinished saves too. A checkpoint loses its name first."""
        for path in list(self._folder.glob("*")) if jax.process_index() == 0 else []:
            if path.name.isdecimal() and int(path.name) not in keep:
                shutil.rmtree(path.rename(path.with_suffix(".removed")))
            elif re.fullmatch(r"\d+\.(removed|orbax-checkpoint-tmp.*)", path.name):
                shutil.rmtree(path, ignore_errors=True)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            steps = saved_steps(self._folder)
            self._remove(keep=steps)
            intact = f"The checkpoint of step {steps[-1]} is whole. " if steps else ""
            raise OSError(
                f"cannot save step {self._saving} in {self._folder}: {_cause(error)}. "
                f"{intact}Mend that, and run the same command again."
            ) from error

    def save(self, step: int, state: State) -> None:
        """Returns once the arrays are off the devices, so they may then be donated."""
        self.wait()
        self._saving = step
        with self._reporting():
            self._remove(keep=saved_steps(self._folder)[-1:])
            self._orbax.save(self._path(step), arrays(state), custom_metadata={"format": FORMAT})

    def check(self) -> None:
        """Raises if the save in the background has failed."""
        with self._reporting():
            self._orbax.check_for_errors()

    def wait(self) -> None:
        with self._reporting():
            self._orbax.wait_until_finished()

    def restore(self, step: int, like: State) -> State:
        """The state of `step`, with the shapes and shardings of `like`, whatever devices saved it."""
        path = self._folder / str(step)
        with self._reading(path):
            metadata: Any = self._orbax.metadata(self._path(step))
            found = {name: (x.shape, x.dtype) for name, x in metadata.item_metadata.tree.items()}
            format = metadata.custom_metadata["format"]
        check_format(format, path)
        wanted = {name: (x.shape, x.dtype) for name, x in arrays(like).items()}
        for name in wanted | found:
            if wanted.get(name) != found.get(name):
                there, here = (
                    f"{t[name][1]}{list(t[name][0])}" if name in t else "absent" for t in (found, wanted)
                )
                raise ValueError(
                    f"{path} is of another model or optimizer: {name} is {there} there and {here} here. "
                    "Use a new folder."
                )
        with self._reading(path):
            return _from_arrays(self._orbax.restore(self._path(step), arrays(like)), like)

    @contextlib.contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # Orbax raises many kinds, a bare Exception among them.
            raise ValueError(
                f"cannot read the checkpoint {path}: {_cause(error)}. "
                "If it is damaged, remove it, and the run resumes from the one before."
            ) from error

    def __exit__(self, *_: object) -> None:
        try:
            self.wait()
        finally:
            self._orbax.close()
