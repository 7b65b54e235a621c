"""`xtrain train`: it parses, calls the library and prints."""

import contextlib
import functools
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import jax
import jax.numpy as jnp
import typer

from xtrain_jax import training
from xtrain_jax.caching.api import cache_programs
from xtrain_jax.commands import run_config
from xtrain_jax.commands.output import one_line_errors, printable
from xtrain_jax.dispatch import routing
from xtrain_jax.generation.loop import generate
from xtrain_jax.models.hf.atomic import require_local
from xtrain_jax.models.hf.pretrained import load_pretrained
from xtrain_jax.models.params import compute_dtype, count_params
from xtrain_jax.training import (
    Model,
    Options,
    Settings,
    Task,
    config_values,
    estimates,
    folder,
    identity,
    language_model,
    lora,
    memory,
)
from xtrain_jax.training.buckets import Folder, as_folder, local
from xtrain_jax.training.data.corpus import Corpus
from xtrain_jax.training.data.record_set import RecordSet
from xtrain_jax.training.display import Display, print_to_stderr
from xtrain_jax.training.processes import together
from xtrain_jax.training.settings import ON_RECORDS, PRESETS
from xtrain_jax.training.task import explain_step

SAMPLE_TEMPERATURE = 0.8
SHOWN_METRICS = ("accuracy", "margin", "reward", "completion_length", "kl")

type Data = Corpus | RecordSet[Any]


def _option(help: str, default: str | None = None) -> Any:
    """`default` describes one that depends on the rest."""
    return typer.Option(help=f"{help}  [default: {default}]" if default else help, show_default=not default)


def _unless_from_a_failed_save(report: Callable[[Any], object], unraisable: Any) -> None:
    """Once one write of a save fails, Orbax closes the event loop to which the others still report."""
    if str(unraisable.exc_value) != "Event loop is closed":
        report(unraisable)


@contextlib.contextmanager
def _stopping_cleanly() -> Iterator[None]:
    for name in ("absl", "asyncio", "fsspec", "gcsfs"):  # They log pages about errors that they then raise.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = functools.partial(_unless_from_a_failed_save, sys.unraisablehook)
    try:
        with one_line_errors():
            yield
    except training.Interrupted as stop:
        print_to_stderr(str(stop))
        raise typer.Exit(128 + stop.signal_number) from None


def _join(distributed: bool, coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    if not distributed and (coordinator, processes, process_id) == (None, None, None):
        return
    if not distributed and not (coordinator and process_id in range(processes or 0)):
        raise ValueError(
            "give --coordinator HOST:PORT, --processes N and a --process-id from 0 to N - 1, "
            f"or --distributed; got {coordinator}, {processes} and {process_id}."
        )
    # Before the first step nothing needs saving. A KeyboardInterrupt would wait for the others at exit.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    training.join_processes(coordinator, processes, process_id)


def _find_run(
    name: str, out: Folder | None, open_model: Callable[..., tuple[Model, Settings]], load: Callable[..., Any]
) -> tuple[Folder, Model, Settings, Data, Task]:
    """The run's folder and what it trains. `load` gives the corpus and task of a model and its settings.

    The default folder's name depends on the weights and the tokenizer, whose branch on the hub may have moved
    since the run began. So the commits of earlier runs with these settings are tried before the latest.
    """
    model, settings = open_model(run=out)
    tried = [model.revisions]
    for earlier in folder.default_folders(name) if model.revisions and not out else ():
        recorded = folder.recorded_identity(earlier)
        revisions = {
            x: recorded.get(identity.REVISIONS, {}).get(x, now) for x, now in model.revisions.items()
        }
        if revisions in tried:
            continue
        if earlier == folder.default_folder(name, recorded | identity.of_settings(settings), settings.steps):
            tried.append(revisions)
            corpus, task = load(*(opened := open_model(run=earlier)))
            if (found := folder.find(name, task.identity, task.steps)).exists():
                return found, *opened, corpus, task
            del corpus, task  # It holds the weights.
    corpus, task = load(model, settings)
    return out or folder.find(name, task.identity, task.steps), model, settings, corpus, task


def _option_types() -> dict[str, Any]:
    """What a config file may hold."""
    return {
        name: x for name, x in get_type_hints(train).items() if name not in ("context", "config", "return")
    }


def _read_config(context: typer.Context, path: Path | None) -> Path | None:
    """The file's values become the options' defaults, which flags then override."""
    if path:
        with one_line_errors():
            context.default_map = run_config.read(path, _option_types())
    return path


def _fields(cls: type, given: dict[str, Any]) -> dict[str, Any]:
    """The options that are set, and are fields of the dataclass."""
    return {name: x for name, x in given.items() if name in config_values.fields_of(cls) and x is not None}


def _introduction(name: str, model: Model, data: str, options: Options, out: Folder) -> str:
    devices = options.placement().devices
    where = f"{len(devices)} × " * (len(devices) > 1) + devices[0].device_kind
    return (
        f"Model: {name}, {count_params(model.config):,} parameters, on {where}\n{printable(data)}\nRun: {out}"
    )


def _sample(model: Model, settings: Settings, options: Options, exported: Path, length: int) -> str:
    size = count_params(model.config) * jnp.dtype(compute_dtype()).itemsize
    if options.placement().splits_weights and 2 * size > memory.capacity(jax.local_devices()[0]):
        return "No sample: the whole model would take over half of one device's memory."
    config, params = load_pretrained(exported, dtype=compute_dtype())
    (tokens,) = generate(
        config,
        params,
        [model.tokenizer.encode("\n") or [0]],  # Some tokenizers drop all space.
        max_tokens=length,
        temperature=SAMPLE_TEMPERATURE,
        key=jax.random.key(settings.seed),
        vocab_size=model.tokenizer.vocab_size,
        window=settings.seq_len,
    )
    text = model.tokenizer.decode(token for token in tokens if token not in config.stop_tokens)
    return f"Sample:\n{printable(text)}"


def train(
    context: typer.Context,
    files: Annotated[
        list[str] | None,
        typer.Argument(
            help="Files, folders, or data sets on the hub, each with any options of its own, as in "
            "code.jsonl::weight=3::field=body. With none, Python's help topics.",
            show_default=False,
        ),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            help="A TOML file with any of these options. Flags override it.",
            is_eager=True,
            callback=_read_config,
        ),
    ] = None,
    out: Annotated[
        Path | None, _option("The run's folder, or gs://BUCKET/PATH.", "runs/MODEL-DIGEST")
    ] = None,
    model: Annotated[
        str,
        _option(
            f"A preset ({', '.join(PRESETS)}), a folder with a config.json, or to fine-tune, "
            "a model's folder or OWNER/NAME[@REVISION]."
        ),
    ] = "tiny",
    shape: Annotated[
        list[str] | None, _option("NAME=VALUE that changes a preset, as in layers=6; may be repeated.")
    ] = None,
    tokenizer: Annotated[
        str | None, _option("A tokenizer.json, folder or name.", "bytes, or the model's")
    ] = None,
    steps: Annotated[int | None, _option("Updates of the weights.", "the model's")] = None,
    batch_size: Annotated[int | None, _option("Sequences, pairs or prompts a step.", "the model's")] = None,
    seq_len: Annotated[int | None, _option("Tokens a sequence.", "the model's")] = None,
    learning_rate: Annotated[float | None, _option("The schedule's peak.", "the model's")] = None,
    warmup_steps: Annotated[int | None, _option("Steps up to the peak.", "a twentieth")] = None,
    schedule: Annotated[
        str, _option("After the warm-up: cosine, wsd (warm-up, stable, decay), linear or constant.")
    ] = Settings.schedule,
    decay_steps: Annotated[int | None, _option("Steps over which wsd falls.", "a fifth")] = None,
    final_learning_rate: Annotated[
        float | None, _option("The schedule's end.", "0, or for cosine a tenth of the peak")
    ] = None,
    optimizer: Annotated[str, _option("adamw, or muon for the layers' matrices.")] = Settings.optimizer,
    b1: Annotated[float, _option("The decay of Adam's first moment.")] = Settings.b1,
    b2: Annotated[float, _option("The decay of its second moment.")] = Settings.b2,
    moment_dtype: Annotated[
        str, _option("AdamW's moments: float32, or to save memory bfloat16 or int8.")
    ] = Settings.moment_dtype,
    weight_dtype: Annotated[
        str, _option("The weights: float32, or to save memory only bfloat16.")
    ] = Settings.weight_dtype,
    ema_decay: Annotated[
        float | None, _option("Evaluate and export a moving average of the weights, with this decay.")
    ] = None,
    dropout: Annotated[
        float | None, _option("Replaces the model's own rates of dropout. 0 turns it off.")
    ] = None,
    weight_decay: Annotated[float, _option("On matrices and tables.")] = Settings.weight_decay,
    max_grad_norm: Annotated[float, _option("Gradients are clipped to it.")] = Settings.max_grad_norm,
    seed: Annotated[int, _option("Decides the weights, batches and sample.")] = Settings.seed,
    objective: Annotated[str, _option("lm for the next token, dpo, distill or grpo.")] = Settings.objective,
    beta: Annotated[
        float | None, _option("How closely dpo or grpo keeps to the first model.", "0.1 and 0")
    ] = None,
    teacher: Annotated[str | None, _option("The folder or name of the model to distil.")] = None,
    temperature: Annotated[float | None, _option("Of distill's logits, or of grpo's samples.", "1")] = None,
    reward: Annotated[
        list[str] | None, _option("A function for grpo, as FILE.py:NAME or MODULE:NAME; may be repeated.")
    ] = None,
    group_size: Annotated[int | None, _option("Completions that grpo draws of each prompt.", "8")] = None,
    max_completion_tokens: Annotated[int | None, _option("In each of them.", "256")] = None,
    lora_rank: Annotated[int | None, _option("Train LoRA adapters of this rank.", "all weights")] = None,
    lora_alpha: Annotated[float, _option("Adapters count alpha / rank times.")] = Settings.lora_alpha,
    bits: Annotated[int | None, _option("Quantise the model under LoRA to 4 or 8 bits.")] = None,
    eval_data: Annotated[
        list[str] | None, _option("A source for the held-out loss; may be repeated.", "a part of the data")
    ] = None,
    subset: Annotated[str | None, _option("A data set's configuration.", "its default")] = None,
    split: Annotated[str | None, _option("The split of a data set to train on.", "train")] = None,
    field: Annotated[
        str | None, _option("Where a record has its text or chat, or PROMPT,REPLY.", "any usual form")
    ] = None,
    encoding: Annotated[str | None, _option("Of text, JSON and CSV.", "utf-8")] = None,
    delimiter: Annotated[
        str | None, _option("Between the cells of CSV.", "a comma, or in .tsv a tab")
    ] = None,
    token_dtype: Annotated[str | None, _option("Of the ids in .bin files, such as uint16.")] = None,
    chat_template: Annotated[
        str | None, _option("One of the model's by name, plain, raw or a Jinja file.", "the model's")
    ] = None,
    template_option: Annotated[
        list[str] | None, _option("NAME=VALUE for the chat template; may be repeated.")
    ] = None,
    mask_documents: Annotated[bool, _option("Keep attention within each document.")] = True,
    cache: Annotated[
        Path | None, _option("Where tokens and compiled programs are kept.", "~/.cache/xtrain")
    ] = None,
    save_every: Annotated[int | None, _option("Steps between checkpoints.", "five minutes")] = None,
    eval_every: Annotated[int, _option("Steps between held-out losses.")] = Options.eval_every,
    eval_batches: Annotated[int, _option("The most batches in one.")] = language_model.EVAL_BATCHES,
    micro_batches: Annotated[int, _option("Run each batch in so many parts, to save memory.")] = 1,
    fp8: Annotated[bool, _option("Multiply in 8-bit floats: faster on Hopper, and less exact.")] = False,
    recompute: Annotated[bool, _option("Run each layer again in the backward pass, to save memory.")] = False,
    offload: Annotated[bool, _option("Recompute, and keep each layer's input in host memory.")] = False,
    mlp_chunk: Annotated[
        int | None, _option("Recompute, and run the MLP on so many positions at a time.")
    ] = None,
    devices: Annotated[int | None, _option("How many to use.", "all")] = None,
    fully_sharded: Annotated[bool, _option("Split the weights and moments over the devices.")] = False,
    mesh: Annotated[
        str | None, _option("Devices along data, fsdp, expert, context and tensor, as in fsdp=4,tensor=2.")
    ] = None,
    distributed: Annotated[bool, _option("Join the processes that Slurm or MPI started.")] = False,
    coordinator: Annotated[
        str | None, _option("HOST:PORT of process 0, for processes started by hand.")
    ] = None,
    processes: Annotated[int | None, _option("How many there are.")] = None,
    process_id: Annotated[int | None, _option("Which this is, from 0.")] = None,
    sample_tokens: Annotated[int, _option("The length of the closing sample; 0 for none.")] = 400,
    implementation: Annotated[str, _option("How ops run: auto, pallas, xla or interpret.")] = "auto",
    tensorboard: Annotated[bool, _option("Write the metrics for TensorBoard too.")] = False,
    wandb: Annotated[str | None, _option("A project of Weights & Biases to send the metrics to.")] = None,
    profile: Annotated[bool, _option("Write a trace of a few steps.")] = False,
    explain: Annotated[
        bool, _option("Print each op's route, and for several GPUs an estimate. Do not train.")
    ] = False,
) -> None:
    """Train or fine-tune a model on text, chats, preferences or rewards. The same command again resumes."""
    arguments = dict(locals())
    given = {name: arguments[name] for name in _option_types()}
    for name in run_config.TABLES:  # A flag overrides one entry of the file's table, and not all.
        in_file, flags = context.lookup_default(name) or [], given[name] or []
        given[name] = [entry for entry in in_file if entry not in flags] + flags
    with _stopping_cleanly(), routing.implementation(implementation), contextlib.ExitStack() as stack:  # pyright: ignore[reportArgumentType]
        if sample_tokens < 0:
            raise ValueError(f"sample_tokens must be at least 0; got {sample_tokens}.")
        if run := out and as_folder(out):
            folder.check_path(run)
        if cache:
            require_local(cache, "--cache")
        stack.enter_context(cache_programs(cache))
        if offload:
            memory.lift_pinned_memory_limit()
        options = Options(**_fields(Options, given))
        tables = {name: run_config.assignments(name, given[name]) for name in run_config.TABLES}

        _join(distributed, coordinator, processes, process_id)
        if explain:
            options = stack.enter_context(estimates.on_any_machine(options))
        display = Display(quiet=jax.process_index() > 0)

        def load(opened: Model, settings: Settings) -> tuple[Data, Task]:
            language_model.check(opened, settings)
            loader = functools.partial(training.load_corpus, seq_len=settings.seq_len)
            if settings.objective in ON_RECORDS:
                loader = functools.partial(training.load_records, settings=settings)
            with display.tokenising() as progress:
                corpus = loader(
                    files or [],
                    opened.tokenizer,
                    eval_data=eval_data or [],
                    subset=subset,
                    split=split,
                    field=field,
                    encoding=encoding,
                    delimiter=delimiter,
                    token_dtype=token_dtype,
                    chat_template=chat_template,
                    template_options=tables["template_option"],
                    cache=cache,
                    progress=progress,
                )
            return corpus, training.make_task(opened, settings, corpus, options, eval_batches=eval_batches)

        with together():
            open_model = functools.partial(
                training.open_model, model, tokenizer, shape=tables["shape"], **_fields(Settings, given)
            )
            run, opened, settings, corpus, task = _find_run(model, run, open_model, load)
        if explain:
            display.print(str(explain_step(task, options)))
            if (placement := options.placement()).sizes and placement.devices[0].platform == "gpu":
                estimate = estimates.estimate_step(task, placement, micro_batches, recompute=recompute)
                display.print(f"\n{estimate}")
            return

        data = training.describe_corpus(corpus, settings)
        out, introduction = local(run), _introduction(model, opened, data, options, run)
        exported, keeps_export = out / folder.MODEL, folder.must_keep_export(out, task.steps)

        def export(state: training.State) -> None:
            if settings.lora_rank and opened.pretrained:
                lora.export_adapters(out / folder.ADAPTER, opened.config, opened.pretrained, state)
            if not keeps_export:
                training.export(exported, opened, settings, corpus, task, state)

        with display.training(introduction, task.steps, SHOWN_METRICS) as (show_start, report):

            def started(step: int) -> None:
                if jax.process_index() == 0:
                    run_config.write_resolved(run, given, opened, settings, corpus)
                show_start(step)

            training.train(task, run, options, started=started, report=report, finished=export)
        if profile and (out / folder.PROFILE).exists():
            display.print(f"The trace is in {run / folder.PROFILE}")
        display.print(f"{'Kept' if keeps_export else 'Saved'} the model in {run / folder.MODEL}")
        if settings.lora_rank:
            display.print(f"Saved its adapters in {run / folder.ADAPTER}")
        with together():  # A process that exits waits only 300 seconds for the others.
            if sample_tokens and jax.process_index() == 0:
                display.print(f"\n{_sample(opened, settings, options, exported, sample_tokens)}")
