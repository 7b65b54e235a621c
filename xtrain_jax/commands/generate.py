"""`xtrain generate`. The text goes to standard output and all else to standard error."""

import functools
import secrets
from pathlib import Path
from typing import Annotated, Any

import jax
import typer
from typer import Option

from xtrain_jax.commands.completions import complete_all, open_results
from xtrain_jax.commands.model_options import Bits, Dtype, Implementation, ModelName, load_model, running
from xtrain_jax.commands.prompts import encode_prompt, read_prompts
from xtrain_jax.commands.replies import ReplyPrinter, converse, show
from xtrain_jax.generation import loop
from xtrain_jax.generation.options import check_options, check_prompts, checked_stop_strings
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.hf.config_file import GENERATION_CONFIG
from xtrain_jax.models.hf.files import is_run, pinned
from xtrain_jax.models.hf.generation_config import generation_defaults
from xtrain_jax.models.hf.pretrained import load_config
from xtrain_jax.models.tokenizer import Tokenizer, load_tokenizer
from xtrain_jax.training.display import print_to_stderr

DEFAULTS = dict(max_tokens=256, temperature=0.8, stop_strings=())
# Up to this length, decoding a prompt token by token takes less time than compiling the prefill.
MAX_TOKENS_WITHOUT_PREFILL = {"gpu": 2048, "cpu": 32}


def _check(max_tokens: int | None, seed: int | None, n: int) -> None:
    for name, count in (("--max-tokens", max_tokens), ("--samples", n)):
        if count is not None and count < 1:
            raise ValueError(f"{name} must be at least 1; got {count}.")
    if seed is not None and not 0 <= seed < 2**31:
        raise ValueError(f"--seed must be from 0 to {2**31 - 1}; got {seed}.")


def _check_mode(prompt: str | None, file: Path | None, chat: bool, **for_file: Any) -> None:
    if prompt is not None and file is not None:
        raise ValueError("Give a prompt or --prompts, but not both.")
    if prompt is None and file is None and not chat:
        raise ValueError("Give a prompt, --prompts FILE, or --chat alone for a conversation.")
    if file is None and (given := [name for name, value in for_file.items() if value]):
        raise ValueError(f"--{given[0].replace('_', '-')} is for a file of prompts. Add --prompts.")
    if for_file["resume"] and not for_file["out"]:
        raise ValueError("--resume finishes a file of results. Name it with --out.")


def _checked(options: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    options = DEFAULTS | options | {"top_k": options.get("top_k") or None}
    check_options(**{name: value for name, value in options.items() if name != "stop_strings"})
    checked_stop_strings(options["stop_strings"], tokenizer)
    if not options["max_tokens"]:
        raise ValueError("max_new_tokens must be at least 1; got 0.")
    return options


def _sampling(config: ModelConfig, tokenizer: Tokenizer, **given: Any) -> tuple[dict[str, Any], list[str]]:
    """The options of `xt.generate`, and a note of those that are the model's own."""
    given = {name: value for name, value in given.items() if value is not None}
    _checked(given, tokenizer)
    try:
        own = {name: value for name, value in generation_defaults(config).items() if name not in given}
        if own.get("temperature") == 0 and given.keys() & {"top_k", "top_p", "min_p"}:
            del own["temperature"]  # These ask for sampling.
        options = _checked(own | given, tokenizer)
    except ValueError as error:
        raise ValueError(f"The model's {GENERATION_CONFIG}: {error}") from None
    listed = ", ".join(f"{name} {value!r}" for name, value in own.items())
    return options, [f"{listed} from {GENERATION_CONFIG}"] if own else []


def _own(text: str, otherwise: object) -> Any:
    return Option(help=f"{text}  [default: the model's, or {otherwise}]")


def generate(
    model: ModelName,
    prompt: Annotated[
        str | None, typer.Argument(help="The text to continue, or with --chat to reply to.")
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Apply the model's chat template. With no prompt, hold a conversation.")
    ] = False,
    system: Annotated[str | None, Option(help="With --chat, the system message.")] = None,
    max_tokens: Annotated[int | None, _own("The most tokens to generate.", DEFAULTS["max_tokens"])] = None,
    temperature: Annotated[
        float | None, _own("0 takes the likeliest token.", DEFAULTS["temperature"])
    ] = None,
    top_k: Annotated[int | None, _own("Draw from this many of the likeliest tokens; 0 is all.", 0)] = None,
    top_p: Annotated[float | None, _own("Draw from this share of the probability.", 1)] = None,
    min_p: Annotated[float | None, _own("Draw from tokens this share as likely as the likeliest.", 0)] = None,
    repetition_penalty: Annotated[float | None, _own("Above 1, repeats are less likely.", 1)] = None,
    stop: Annotated[list[str] | None, _own("End before this text. May be repeated.", "none")] = None,
    seed: Annotated[int | None, Option(help="Decides the draws.  [default: a new one]")] = None,
    prompts: Annotated[
        Path | None,
        Option(help="A file of prompts: one a line in .txt, or JSON Lines, JSON, CSV or Parquet."),
    ] = None,
    out: Annotated[
        Path | None, Option(help="The file for their results, as JSON Lines.  [default: standard output]")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Add the results that --out still lacks.")] = False,
    samples: Annotated[int, Option(help="The completions of each prompt of the file.")] = 1,
    log_probs: Annotated[
        bool,
        Option("--log-probs", help="Results also hold their tokens and those tokens' log-probabilities."),
    ] = False,
    field: Annotated[str | None, Option(help="The field or column that holds the prompt.")] = None,
    encoding: Annotated[str | None, Option(help="That of the file of prompts.  [default: utf-8]")] = None,
    delimiter: Annotated[str | None, Option(help="Between the cells of a CSV file.  [default: ,]")] = None,
    bits: Bits = None,
    fp8_cache: Annotated[
        bool, Option("--fp8-cache", help="Keep keys and values in 8 bits, for large batches and long texts.")
    ] = False,
    dtype: Dtype = None,
    implementation: Implementation = "auto",
) -> None:
    """Continue a prompt or a file of them, or chat."""
    with running(model, bits, dtype, implementation, length_option="--max-tokens"):
        # Whatever can be refused is refused before the weights are fetched.
        _check(max_tokens, seed, samples)
        reading: Any = dict(field=field, encoding=encoding, delimiter=delimiter)
        writing = dict(out=out, resume=resume, samples=samples > 1, log_probs=log_probs)
        _check_mode(prompt, prompts, chat, **reading, **writing)
        if system is not None and not chat:
            raise ValueError("--system is a chat message. Add --chat.")
        source = pinned(model)
        config, tokenizer = load_config(source), load_tokenizer(source)
        filters = dict(top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty)
        options, notes = _sampling(
            config, tokenizer, max_tokens=max_tokens, temperature=temperature, stop_strings=stop, **filters
        )
        if samples > 1 and not options["temperature"]:
            raise ValueError(
                "At temperature 0 all --samples would be the same. Give a --temperature above 0."
            )
        seed = secrets.randbelow(2**31) if seed is None else seed
        notes += [f"seed {seed}"] if options["temperature"] else []

        def loaded(is_chat: bool) -> ReplyPrinter:
            params = load_model(source, bits, dtype)[1]
            stops = {*config.stop_tokens, tokenizer.eos_id, *(tokenizer.end_of_turn_ids() if is_chat else ())}
            stops = {token for token in range(config.vocab_size) if token in stops}
            # A run's model learned from windows of a longer text, so it can go on past its context.
            window = config.context if is_run(model) else None
            of_model = dict(
                tokenizer=tokenizer, vocab_size=tokenizer.vocab_size, stop_tokens=stops, window=window
            )
            asked = dict(details=log_probs, fp8_cache=fp8_cache, **options)
            call = functools.partial(loop.generate, config, params, **of_model, **asked)
            return ReplyPrinter(call, config, tokenizer, stops, options["stop_strings"])

        if prompts is not None:
            batch = read_prompts(prompts.expanduser(), config, tokenizer, chat=chat, system=system, **reading)
            with open_results(out and out.expanduser(), batch, resume) as results:
                report = complete_all(loaded(batch[0].is_chat).generate, batch, results, samples, seed)
            print_to_stderr("; ".join([report, *notes]))
        elif prompt is None:
            encode_prompt(tokenizer, "?", chat, system)  # The template may be missing, or refuse --system.
            printer = loaded(chat)
            print_to_stderr("; ".join(["Ctrl-C stops a reply, and Ctrl-D ends the chat", *notes]))
            converse(printer, system, options["max_tokens"], seed)
        else:
            check_prompts(config, [ids := encode_prompt(tokenizer, prompt, chat, system)])
            printer = loaded(chat)
            show("" if chat else prompt)
            prefill = len(ids) > MAX_TOKENS_WITHOUT_PREFILL.get(jax.default_backend(), 0)
            rate, limits = printer.reply(ids, key=jax.random.key(seed), prefill=prefill)
            print_to_stderr("; ".join([rate, *notes, *limits]))
