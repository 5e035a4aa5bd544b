"""Queues, keys, callers that leave, and servers that die."""

import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from urllib.parse import urlsplit

import openai
import pytest
import torch
from transformers import AutoTokenizer

from tests import sabotage
from tests.gateway.callers import ENDLESS, HELLO, metric, start_gateway
from tests.models import local_model
from tests.swarm import record_of, wait_until

pytestmark = pytest.mark.slow


def test_a_killed_server_changes_nothing_and_with_no_spare_its_blocks_are_named(swarm, babbler, tmp_path):
    (slow := tmp_path / "slow").touch()
    servers = swarm.serve(babbler, "0:4", "4:8", "4:8", sabotage=partial(sabotage.slow, slow, 0.02))
    gateway, by_id = start_gateway(swarm, babbler, "--route_timeout", "1"), {server.id: server for server in servers}
    asked = ENDLESS | {"model": "m", "messages": HELLO, "seed": 3, "max_tokens": 50}

    def stream_and_kill():
        text, routes = "", []
        for nth, chunk in enumerate(
            gateway.api.chat.completions.create(**asked, stream=True, stream_options={"include_route": True})
        ):
            text += chunk.choices[0].delta.content or ""
            routes += [chunk.route] if hasattr(chunk, "route") else []
            if nth == 4:
                by_id[routes[-1][-1]["peer_id"]].kill()
        return text, len(routes)

    expected = gateway.api.chat.completions.create(**asked).choices[0].message.content
    assert stream_and_kill() == (expected, 2)
    with pytest.raises(openai.APIError, match="No working server holds blocks 4:8"):
        stream_and_kill()
    for stream in (False, True):
        with pytest.raises(openai.InternalServerError, match="blocks 4:8") as caught:
            gateway.api.chat.completions.create(**asked, stream=stream)
        assert caught.value.status_code == 503 and "127.0.0.1" not in caught.value.message
    assert gateway.http.get("/health").status_code == 503 and metric(gateway, "requests_total", status="503") == 3
    swarm.serve(babbler, "4:8")
    assert gateway.api.chat.completions.create(**asked).choices[0].message.content == expected
    assert gateway.http.get("/health").json() == {"status": "ok"}


def test_a_full_queue_gives_429_and_work_ends_with_its_caller(swarm, babbler, tmp_path):
    flags = ["--update_period", "0.5", "--expiration", "30"]
    (server,) = swarm.serve(babbler, "0:8", flags=flags, sabotage=partial(sabotage.gated, gate := tmp_path / "gate"))
    gateway, watcher = (
        start_gateway(swarm, babbler, "--max_concurrency", "1", "--max_queue", "1"),
        swarm.client(babbler),
    )

    def call(body):
        caller = socket.create_connection(("127.0.0.1", urlsplit(gateway.url).port))
        caller.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        return caller

    gate.touch()  # so that no step returns, and only the caller's leaving can end one
    with call(b"{}"), call(b'{"stream": true}'):
        wait_until(lambda: metric(gateway, "waiting") == record_of(watcher, server).sessions == 1, "the queue to fill")
        with pytest.raises(openai.RateLimitError) as caught:
            gateway.api.completions.create(model="m", prompt="a")
        assert caught.value.response.headers["Retry-After"]
    wait_until(lambda: metric(gateway, "running") == record_of(watcher, server).sessions == 0, "the work to end")
    with ExitStack() as callers:
        for _ in range(2):
            callers.enter_context(call(b'{"n": 100}'))
        wait_until(lambda: metric(gateway, "requests_total", status="429") == 2, "only one large request to get in")
    gate.unlink()
    wait_until(lambda: metric(gateway, "running") == 0, "that one to end")
    with gateway.api.completions.create(model="m", prompt="a", stream=True, **ENDLESS) as stream:
        next(stream)
    wait_until(lambda: metric(gateway, "requests_total", status="499") == 4, "the stream to end")
    assert gateway.api.completions.create(model="m", prompt="a", max_tokens=1).usage.completion_tokens == 1
    assert server.log.count("step queued") < 1000 and "Traceback" not in gateway.log


def test_users_share_passes_and_a_stop_signal_lets_them_finish(swarm, babbler, tmp_path):
    (server,) = swarm.serve(babbler, "0:8", sabotage=partial(sabotage.gated, gate := tmp_path / "gate"))
    gateway = start_gateway(swarm, babbler)
    gate.touch()
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(
            lambda _: gateway.api.completions.create(model="m", prompt="a", **ENDLESS | {"max_tokens": 9}), range(6)
        )
        wait_until(lambda: server.log.count("step queued") == 6, "every user's first step")
        gateway.signal(signal.SIGTERM)
        gate.unlink()
        assert [answer.usage.completion_tokens for answer in answers] == [9] * 6
    assert "pass of [1, 1, 1" in server.log and gateway.exit_code() == 0


def test_only_listed_keys_and_origins_are_let_in(swarm, babbler):
    flags = ["--api_key", "first-key", "second-key", "--cors_origins", "https://friend.example/"]
    gateway = start_gateway(swarm, babbler, *flags, api_key="second-key")
    assert gateway.api.models.retrieve("m").id == "m"
    with pytest.raises(openai.AuthenticationError):
        gateway.api.with_options(api_key="second").models.list()
    statuses = {path: gateway.http.get(path).status_code for path in ("/", "/health", "/metrics", "/v1/models")}
    assert statuses == {"/": 200, "/health": 503, "/metrics": 401, "/v1/models": 401}
    assert gateway.http.post("/v1/completions", json={}).status_code == 401 and "-key" not in gateway.log
    for origin, status in ("https://friend.example", 200), ("https://elsewhere.example", 400):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        assert gateway.http.options("/v1/completions", headers=headers).status_code == status


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api_key", " "], "empty"),
        (["--cors_origins", "x.example"], "not an origin"),
        (["--chat_template", "/no"], "/no"),
    ],
)
def test_a_mistaken_flag_is_one_line(swarm, flags, cause):
    gateway = swarm.command("gateway", "model", *flags)
    assert gateway.exit_code() == 1 and cause in gateway.log and len(gateway.log.splitlines()) == 1


def test_a_prefix_is_shared_within_an_api_key_and_a_draft_model_changes_no_answer(swarm, babbler, tmp_path):
    (server,) = swarm.serve(babbler, "0:8", sabotage=partial(sabotage.gated, tmp_path / "no gate"))
    gateway = start_gateway(swarm, babbler, "--api_key", "ada", "bob", "--draft", babbler)
    prompt = list(range(100, 200))

    def ask(key):
        before = len(server.log)
        answer = gateway.api.with_options(api_key=key).completions.create(
            model="m", prompt=prompt, seed=3, max_tokens=9
        )
        return answer.choices[0].text, re.search(r"pass of \[(\d+)", server.log[before:])[1]

    texts, first_passes = zip(*map(ask, ["ada", "bob", "ada"]), strict=True)
    torch.manual_seed(3)
    expected = local_model(babbler).generate(torch.tensor([prompt]), max_new_tokens=9)[0, 100:]
    assert first_passes == ("64", "64", "4") and set(texts) == {AutoTokenizer.from_pretrained(babbler).decode(expected)}
