"""`vllm serve` on loopback, with its engine and its workers in processes of their own."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time

import httpx
import torch

from autotune.cli import main
from tests.integrations import engines, models
from tests.integrations.features import Feature, relative_error, tokens

_START_UP_S = 600


def assert_serves(folder, tp, *flags):
    feature, prompt = Feature("llama", "q8_0"), tokens(40, 0)
    model, log, recording = feature.save(folder / "model"), folder / "log", folder / "calls.jsonl"
    options = {**engines.SMALL, "attention_backend": "AUTOTUNE", "kv_cache_dtype": "q8_0", "tensor_parallel_size": tp}
    flags = [*flags, *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())]
    with _server(folder / "model", flags, log, {"AUTOTUNE_RECORD": str(recording)}) as client:
        request = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        request |= {"logprobs": models.VOCABULARY, "return_tokens_as_token_ids": True}
        (choice,) = client.post("/v1/completions", json=request).raise_for_status().json()["choices"]
        time.sleep(4)  # a recording is saved every 2 seconds, and vLLM kills its workers

    rows = [[row[f"token_id:{n}"] for n in range(models.VOCABULARY)] for row in choice["logprobs"]["top_logprobs"]]
    expected = models.log_probabilities(model, prompt, choice["token_ids"], ("q8_0", "q8_0"))
    assert relative_error(torch.tensor(rows), expected) < feature.tolerance

    (line,) = (line for line in log.read_text().splitlines() if "To tune them here: autotune " in line)
    assert main([*shlex.split(line.partition("here: autotune ")[2]), "--gpu", "sm86", "--dry-run"]) == 0

    calls = [json.loads(line) for line in recording.read_text().splitlines()]
    assert {call["problem"]["heads"] for call in calls} == {model.config.num_attention_heads // tp}
    warmed = int(line.partition("is warm for ")[2].split()[0])
    assert len({str(call["problem"]) for call in calls}) < warmed
    prompts = [call for call in calls if call["problem"].get("q_len") == 64 and "batch" not in call["problem"]]
    assert sum(call["calls"] for call in prompts) >= tp * model.config.num_hidden_layers


@contextlib.contextmanager
def _server(model, flags, log, variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host=127.0.0.1", f"--port={port}"]
    environment = {**os.environ, "VLLM_WORKER_MULTIPROC_METHOD": "spawn", **variables}
    with log.open("w") as output:
        server = subprocess.Popen([*command, *flags], env=environment, stdout=output, stderr=output, process_group=0)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
            deadline = time.monotonic() + _START_UP_S
            while not _is_ready(client):
                assert server.poll() is None, "the server has ended"
                assert time.monotonic() < deadline, "the server is not ready"
                time.sleep(0.5)
            yield client
        server.terminate()
        server.wait(60)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        print(log.read_text())


def _is_ready(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False
