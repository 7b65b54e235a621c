"""The `xtrain` command: it parses, calls the library and prints."""

import contextlib
import dataclasses
import platform
import time
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import optax
import typer
from rich import progress
from rich.console import Console

from xtrain_jax.generation.sampling import sample
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.params import count_params
from xtrain_jax.ops import routing
from xtrain_jax.training import data, folder, loop, step
from xtrain_jax.training.settings import PRESETS, Settings, preset

SAMPLE_TEMPERATURE = 0.8

app = typer.Typer(
    help="Train language models on Pallas kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, FloatingPointError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


@contextlib.contextmanager
def _progress_bar(steps: int) -> Iterator[Callable[[loop.Record], None]]:
    """Gives a function that moves the bar, and prints a line above it for each held-out loss."""
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(highlight=False), refresh_per_second=4) as bar:
        task = bar.add_task("compiling", total=steps, start=False)

        def show(record: loop.Record) -> None:
            loss = f"loss {record.loss:.3f}"
            bar.start_task(task)
            bar.update(task, advance=1, description=f"{loss}  {record.tokens_per_second:,} tokens/s")
            if record.held_out_loss is not None:
                number = str(record.step).rjust(len(str(steps)))
                bar.console.print(f"step {number}  {loss}  held-out loss {record.held_out_loss:.3f}")

        yield show


def _printable(text: str) -> str:
    """`text` without the control characters that a terminal would obey."""
    return "".join("\ufffd" if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)


def _train(name: str, config: ModelConfig, settings: Settings, corpus: data.Corpus, out: Path) -> step.State:
    with folder.metrics_log(out) as log:
        size = count_params(config)
        typer.echo(f"Model: {name}, {size:,} parameters, on {jax.local_devices()[0].device_kind}")
        typer.echo(
            f"Text: {corpus.source}, {len(corpus.training):,} bytes and {len(corpus.held_out):,} held out"
        )
        typer.echo(f"Metrics: {out / folder.METRICS}")
        with _progress_bar(settings.steps) as show:

            def report(record: loop.Record) -> None:
                log(record)
                show(record)

            return loop.train(config, settings, corpus, report)


def _setting(help: str) -> Any:
    return typer.Option(help=f"{help}  [default: the preset's]", show_default=False)


@app.command()
def train(
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="Text files. With none, Python's help topics.", show_default=False),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A new or empty folder for the run.  [default: runs/MODEL-DATE-TIME]")
    ] = None,
    model: Annotated[str, typer.Option(help=f"A preset: {', '.join(PRESETS)}.")] = "tiny",
    steps: Annotated[int | None, _setting("Updates of the weights.")] = None,
    batch_size: Annotated[int | None, _setting("Sequences a step.")] = None,
    seq_len: Annotated[int | None, _setting("Bytes a sequence.")] = None,
    learning_rate: Annotated[float | None, _setting("The schedule's peak.")] = None,
    eval_every: Annotated[int, typer.Option(help="Steps between held-out losses.")] = Settings.eval_every,
    seed: Annotated[int, typer.Option(help="Decides the weights, batches and sample.")] = Settings.seed,
    encoding: Annotated[str, typer.Option(help="The files' encoding.")] = "utf-8",
    sample_bytes: Annotated[int, typer.Option(help="The length of the closing sample; 0 for none.")] = 400,
    implementation: Annotated[
        str, typer.Option(help="How ops run: auto, pallas, xla or interpret.")
    ] = "auto",
    explain: Annotated[
        bool, typer.Option("--explain", help="Print the route of each op in a step, and do not train.")
    ] = False,
) -> None:
    """Train a fresh model on text, byte by byte, and print a sample."""
    with _one_line_errors(), routing.implementation(implementation):  # pyright: ignore[reportArgumentType]
        config, settings = preset(model)
        given = dict(steps=steps, batch_size=batch_size, seq_len=seq_len, learning_rate=learning_rate)
        given = {name: value for name, value in given.items() if value is not None}
        settings = dataclasses.replace(settings, eval_every=eval_every, seed=seed, **given)
        if sample_bytes < 0:
            raise ValueError(f"sample_bytes must be at least 0; got {sample_bytes}.")
        if explain:
            typer.echo(step.explain_step(config, settings))
            return

        corpus = data.load_corpus(files or [], encoding=encoding)
        data.check_length(corpus, settings)
        state = _train(
            model, config, settings, corpus, out or Path("runs", f"{model}-{time.strftime('%Y%m%d-%H%M%S')}")
        )
        if sample_bytes:
            tokens = sample(
                config,
                state.compute_params,
                b"\n",
                jax.random.key(seed),
                max_tokens=sample_bytes,
                context=settings.seq_len,
                temperature=SAMPLE_TEMPERATURE,
                vocab_size=data.BYTE_VALUES,
            )
            typer.echo(f"\nSample:\n{_printable(data.decode(tokens))}")


@app.command()
def info() -> None:
    """Show the versions, the devices, and the route that each op of a training step takes here."""
    typer.echo(f"Python {platform.python_version()}, JAX {jax.__version__}, optax {optax.__version__}")
    for device in jax.devices():
        typer.echo(f"Device {device.id}: {device.device_kind}")
    routes = dict.fromkeys(
        (entry.op, entry.route, entry.reason) for entry in step.explain_step(*preset("small"))
    )
    width = max(len(op) for op, _, _ in routes)
    for op, route, reason in routes:
        typer.echo(f"{op:{width}}  {route:6}  {reason}")


if __name__ == "__main__":
    app()
