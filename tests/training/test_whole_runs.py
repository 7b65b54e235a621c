"""Whole runs of `xtrain train`, under the conditions that a night can bring."""

import contextlib
import functools
import json
import math
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import chex
import jax
import pytest
import safetensors.numpy

import xtrain_jax as xt
from benchmarks import corpus_costs
from tests.support import command_process, loopback_bucket
from tests.support.command_process import run, started
from tests.support.corpora import reply, user, write

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TRAIN = "train topics.jsonl --batch-size 8 --seq-len 16 --eval-every 25 --eval-batches 2 --sample-tokens 0"
SHORT = f"{TRAIN} --steps 30 --learning-rate 1e-3"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Where the runs of all tests go, so that they share compiled programs."""
    path = tmp_path_factory.mktemp("runs")
    paragraphs = "\n".join(topics.values()).split("\n\n")[:500]
    (path / "topics.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs))
    return path


def metrics(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [
        {k: x for k, x in line.items() if k not in ("tokens_per_second", "share_of_peak")} for line in lines
    ]


def weights(folder):
    tensors = safetensors.numpy.load_file(folder / "model/model.safetensors")
    return {name: x.tobytes() for name, x in tensors.items()}


def steps_logged(folder):
    return (folder / "metrics.jsonl").read_bytes().count(b"\n") if (folder / "metrics.jsonl").exists() else 0


def wait_for(condition, process):
    while not condition():
        assert process.is_alive(), f"the run ended early, with status {process.exitcode}"
        time.sleep(0.002)


@pytest.fixture(scope="module")
def one_device(home):
    run(f"{SHORT} --out one", home)
    return home / "one"


@pytest.fixture(scope="module")
def whole(home):
    run(f"{TRAIN} --steps 400 --out whole", home)
    return home / "whole"


def assert_same_curve(folder, reference):
    # On a few batches, the gradient is a thousand times as sensitive as the loss to the weights' rounding.
    for name, tolerance in dict(loss=1e-4, held_out_loss=1e-4, grad_norm=2e-2, tokens=0).items():
        got, want = ([line.get(name, 0) for line in metrics(path)] for path in (folder, reference))
        assert got == pytest.approx(want, rel=tolerance), name
    got, want = (jax.device_get(xt.load_pretrained(path, dtype="float32")[1]) for path in (folder, reference))
    chex.assert_trees_all_close(got, want, atol=1e-4)


def test_twenty_kills_leave_the_bits_and_the_metrics_as_they_would_have_been(home, whole):
    command, folder = f"{TRAIN} --steps 400 --save-every 5", home / "killed"

    def unfinished_saves():
        return {(path.name, path.stat().st_ctime_ns) for path in folder.glob("checkpoints/*tmp*")}

    def is_saving():
        with contextlib.suppress(FileNotFoundError):  # It was finished just now.
            return unfinished_saves() - left_behind

    chance, during_a_save = random.Random(0), 0
    for kill, step in enumerate(sorted(chance.sample(range(250), 20))):
        left_behind = unfinished_saves()
        with started(f"{command} --out killed", home) as process:
            if kill % 5 == 0:  # while it starts, compiles or restores
                until = time.monotonic() + chance.uniform(0, 3)
                wait_for(lambda: time.monotonic() > until or is_saving(), process)  # noqa: B023
            else:
                wait_for(is_saving, process)
                wait_for(lambda: steps_logged(folder) >= step, process)  # noqa: B023
                if kill % 2:
                    wait_for(is_saving, process)
                else:
                    time.sleep(chance.uniform(0, 0.1))
        assert process.exitcode == -signal.SIGKILL
        during_a_save += bool(is_saving())
    print(f"{during_a_save} of 20 kills came during a save")
    assert during_a_save >= 3

    assert "Resuming after step" in run(f"{command} --out killed", home)
    assert metrics(folder) == metrics(whole)
    assert weights(folder) == weights(whole) != {}
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["395", "400"]


def test_a_run_survives_a_second_process_sigterm_and_a_save_that_finds_no_room(home, whole):
    command, folder = f"{TRAIN} --steps 400 --out full", home / "full"
    with started(f"{command} --save-every 5", home) as process:
        wait_for(lambda: steps_logged(folder) >= 10, process)
        os.kill(process.pid, signal.SIGSTOP)
        assert "another process is training in full" in run(command, home, status=1)
        process.terminate()
        os.kill(process.pid, signal.SIGCONT)
        process.join()
    assert process.exitcode == 128 + signal.SIGTERM
    step = steps_logged(folder)

    output = run(f"{command} --save-every 5", home, status=1, file_size_limit=100_000)
    assert re.search(
        rf"Error: cannot save step \d+ .*File too large. The checkpoint of step {step} is intact", output
    )
    assert "Traceback" not in output
    assert [path.name for path in (folder / "checkpoints").iterdir()] == [str(step)]

    assert f"Resuming after step {step} " in run(command, home)
    assert (metrics(folder), weights(folder)) == (metrics(whole), weights(whole))


@pytest.mark.parametrize("options", ["", "--fully-sharded"], ids=["data-parallel", "fully-sharded"])
def test_eight_devices_match_one(home, one_device, options):
    assert "on 8 × cpu" in run(f"{SHORT} {options} --out eight{options}", home, devices=8)
    assert_same_curve(home / f"eight{options}", one_device)


def test_lora_over_int4_on_eight_devices_resumes_on_one_to_the_same_curve(home, one_device):
    command = f"{SHORT} --model one --lora-rank 8 --bits 4"
    run(f"{command} --out lora", home)
    with started(f"{command} --out lora8 --fully-sharded --save-every 1", home, devices=8) as process:
        wait_for(lambda: steps_logged(home / "lora8") >= 3, process)
        os.kill(process.pid, signal.SIGINT)
        process.join()
    assert process.exitcode == 128 + signal.SIGINT
    assert "Resuming after" in run(f"{command} --out lora8", home)
    assert_same_curve(home / "lora8", home / "lora")


def run_two(home, command, *, meanwhile=lambda processes: None, prepare=None):
    """The statuses and outputs of two processes on loopback, with two devices each."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command += f" --coordinator {address} --processes 2"
    options = dict(devices=2, prepare=prepare, environment={"JAX_COORDINATOR_BIND_ADDRESS": address})
    with (
        started(f"{command} --process-id 0", home, log="log0", **options) as first,
        started(f"{command} --process-id 1", home, log="log1", **options) as second,
    ):
        meanwhile([first, second])
        first.join()
        second.join()
    return [first.exitcode, second.exitcode], [(home / f"log{i}").read_text() for i in range(2)]


def test_a_run_in_a_bucket_has_all_its_files_there(home, one_device):
    url, folder = f"gs://{loopback_bucket.BUCKET}/run", home / "from bucket"
    with loopback_bucket.serving() as server:
        connect = functools.partial(loopback_bucket.connect, server.url)
        assert f"Saved the model in {url}/model" in run(f"{SHORT} --out {url}", home, prepare=connect)
    for name, contents in server.objects.items():
        if not name.endswith("/"):
            (path := folder / name.removeprefix("run/")).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
    assert metrics(folder) == metrics(one_device) and weights(folder) == weights(one_device)
    assert f'out = "{url}"' in (folder / "resolved.toml").read_text() and not (home / "gs:").exists()
    assert set(os.listdir(folder)) == set(os.listdir(one_device)) - {"run.lock"}


def test_two_processes_stop_together_resume_and_match_one_device(home, one_device):
    command, folder = f"{SHORT} --mesh fsdp=2,context=2 --out two", home / "two"

    def stop_the_second(processes):
        wait_for(lambda: steps_logged(folder) >= 1, processes[1])
        processes[1].terminate()

    # A save at every step keeps the run from ending before the signal comes.
    statuses, outputs = run_two(home, f"{command} --save-every 1", meanwhile=stop_the_second)
    assert statuses == [128 + signal.SIGTERM] * 2, outputs
    command = command.replace("--mesh fsdp=2,context=2", "--fully-sharded")
    statuses, outputs = run_two(home, command)
    assert statuses == [0, 0], outputs
    assert "on 4 × cpu" in outputs[0]
    assert "Resuming after" in outputs[0]
    assert_same_curve(folder, one_device)

    # Only the second process wrote this file, and only one of the two checks it.
    before = weights(folder)
    path = max(folder.glob("checkpoints/30/ocdbt.process_1/d/*"), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[::-1])
    statuses, outputs = run_two(home, command)
    assert statuses == [0, 0], outputs
    assert ["Set aside a damaged checkpoint" in output for output in outputs] == [True, False]
    assert weights(folder) == before

    statuses, outputs = run_two(home, f"{command} --seed 1")
    assert statuses == [1, 1], outputs
    assert "seed was 0 and is now 1" in outputs[0]
    assert "process 0 could not go on" in outputs[1]
    # One process reads what two wrote.
    assert "already finished" in run(command, home)
    assert weights(folder) == before


@pytest.mark.parametrize(
    "stall",
    [command_process.stall_in_tokenising, command_process.stall_in_compiling_after_a_plain_initialize],
)
def test_sigterm_ends_two_processes_before_the_first_step(home, tmp_path, stall):
    def stop(processes):
        wait_for(lambda: len(list(tmp_path.glob("stalled*"))) == 2, processes[0])
        for process in reversed(processes):
            process.terminate()
            process.join(60)
            process.kill()

    statuses, outputs = run_two(
        tmp_path, SHORT.replace("topics", f"{home}/topics"), meanwhile=stop, prepare=stall
    )
    assert statuses == [-signal.SIGTERM] * 2, outputs


def test_two_processes_outlast_a_slow_export_and_a_slow_sample(home):
    command = f"{SHORT} --fully-sharded --out slow --sample-tokens 2"
    statuses, outputs = run_two(home, command, prepare=command_process.export_and_sample_slowly)
    assert statuses == [0, 0], outputs
    assert "Sample:" in outputs[0]


def test_a_run_whose_stdout_is_closed_saves_on_sighup_and_finishes(home, whole):
    command, folder = f"{TRAIN} --steps 400 --out closed", home / "closed"
    with started(command, home, prepare=command_process.close_stdout) as process:
        wait_for(lambda: steps_logged(folder) >= 10, process)
        os.kill(process.pid, signal.SIGHUP)
        process.join()
    assert process.exitcode == 128 + signal.SIGHUP
    assert [path.name for path in (folder / "checkpoints").iterdir()] == [str(steps_logged(folder))]
    assert run(command, home, prepare=command_process.close_stdout) == ""
    assert (metrics(folder), weights(folder)) == (metrics(whole), weights(whole))


def test_memory_stays_flat_from_100_megabytes_to_a_gigabyte(tmp_path):
    small, large = (corpus_costs.peak_memory(size, tmp_path) for size in (10**8, 10**9))
    print(f"peak memory: {small / 1e6:.0f} MB and {large / 1e6:.0f} MB")
    assert large - small < 20e6


@pytest.mark.skipif(not xt.testing.can_compile(), reason="needs JAX's CUDA plugin")
@pytest.mark.parametrize("fully_sharded", [False, True], ids=["data-parallel", "fully-sharded"])
def test_compiled_for_eight_h100s_a_step_has_our_kernels_and_gathers_no_activations(fully_sharded):
    script = Path(__file__).parents[1] / "support/compile_for_eight.py"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(script.parents[1])}
    found = json.loads(subprocess.check_output([sys.executable, script, str(fully_sharded)], env=environment))
    print(found)
    assert found["kernels"] >= 15  # the matmuls alone
    assert fully_sharded <= found["gathered_elements"] / found["matrix_elements"] <= 2 * fully_sharded
    assert found["other_collectives"] == 0
    assert found["state_on_each"] / found["state"] == pytest.approx(1 / 8 if fully_sharded else 1, rel=0.03)


@pytest.mark.network
@pytest.mark.parametrize("options", ["", "--lora-rank 8 --bits 8"], ids=["all-weights", "lora-over-int8"])
def test_fine_tuning_smollm2_lowers_the_held_out_loss(tmp_path, options):
    """On the file that XTRAIN_TEST_TEXT names, or else on Python's help topics."""
    text = os.environ.get("XTRAIN_TEST_TEXT", "")
    command = f"train {text} --model HuggingFaceTB/SmolLM2-135M --steps 8 --batch-size 2 --seq-len 64"
    command += f" --eval-batches 4 --sample-tokens 0 --out run {options}"
    run(command, tmp_path)
    lines = metrics(tmp_path / "run")
    before, after = lines[0]["initial_held_out_loss"], lines[-1]["held_out_loss"]
    print(f"held-out loss: {before:.3f} to {after:.3f}")
    assert after < before - 0.02 < math.log(49152) / 2
    assert weights(tmp_path / "run")


def tool_chat(city, i):
    name, question = [("weather", "How is the weather in {}?"), ("time", "What time is it in {}?")][i % 2]
    call = {"type": "function", "function": {"name": name, "arguments": {"city": city}}}
    return {
        "tools": [{"type": "function", "function": {"name": x}} for x in ("weather", "time")],
        "messages": [user(question.format(city)), reply(None, tool_calls=[call])],
    }


@pytest.mark.network
def test_smollm2_tuned_on_tool_calls_makes_one_for_a_new_prompt_and_stops(tmp_path):
    cities = """Paris Rome Oslo Lima Cairo Tokyo Delhi Dublin Madrid Boston Sydney Vienna Seoul Berlin Quito
    Accra Hanoi Prague Havana Zagreb Tunis Manila Warsaw Bogota Helsinki Kampala Montevideo Tallinn Dakar"""
    write(tmp_path, {"calls.jsonl": [tool_chat(x, i) for i, x in enumerate(2 * cities.split())]})
    command = "train calls.jsonl --model HuggingFaceTB/SmolLM2-135M --steps 30 --batch-size 2 --seq-len 96"
    run(f"{command} --learning-rate 5e-5 --eval-batches 1 --sample-tokens 0 --out run", tmp_path)

    config, params = xt.load_pretrained(tmp_path / "run", dtype="float32")
    tokenizer, chats = xt.load_tokenizer(tmp_path / "run"), [tool_chat("Nairobi", 0), tool_chat("Lisbon", 1)]
    prompts = [tokenizer.encode_chat(chat["messages"][:1], tools=chat["tools"]) for chat in chats]
    for chat, tokens in zip(
        chats, xt.generate(config, params, prompts, max_tokens=40, temperature=0), strict=True
    ):
        print(text := tokenizer.decode(tokens, skip_special_tokens=False))
        call = re.fullmatch(r"<tool_call>(.*)</tool_call><\|endoftext\|>", text)
        assert json.loads(call[1]) == chat["messages"][1]["tool_calls"][0]["function"]
