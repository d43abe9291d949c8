"""Retries, rate limits, replicas, API keys and proxies."""

import asyncio
import socket
import subprocess
import sys
import time
import tomllib
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from packaging.requirements import Requirement

import si2ca
from si2ca import BadInput, InfrastructureError, Model
from si2ca.core.errors import RunStoppedError
from si2ca.core.plugin_loading.registry import Registry
from support.endpoint_client import (
    DIRECT_MODEL,
    generate_replies,
    make_request,
    make_user_message,
    parametrize_routes,
    run_with_model,
    short_backoff,  # noqa: F401
)
from support.loopback_server import FAULT_KINDS, HttpError, LoopbackServer


@pytest.fixture
def unreachable_url():
    """A URL whose port is bound by this test but not listening."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}/v1"


def make_failing_server(*error_arguments):
    def reply(*_):
        raise HttpError(*error_arguments)

    return LoopbackServer(reply)


def make_concurrent_action(request_count):
    async def send_requests(model):
        requests = (
            make_request(make_user_message(f"{i}"), task_id=f"task-{i % 12}")
            for i in range(request_count)
        )
        return await asyncio.gather(*(model.generate(request, range(1)) for request in requests))

    return send_requests


@parametrize_routes
@pytest.mark.parametrize("kind", FAULT_KINDS)
def test_each_fault_is_retried_by_one_layer(name, kind):
    server = LoopbackServer(fault_rate=1, fault_kinds=(kind,))
    with server, pytest.raises(InfrastructureError):
        generate_replies(server, name=name, attempts=2)
    assert len(server.bodies) == (4 if kind == "429" else 2)


@parametrize_routes
def test_retry_after_is_honored(name, monkeypatch):
    sleep_durations, sleep = [], asyncio.sleep
    get_simulated_time = lambda: time.monotonic() + sum(sleep_durations)  # noqa: E731
    monkeypatch.setattr("si2ca._plugins.models.litellm.load_balancer.monotonic", get_simulated_time)
    monkeypatch.setattr(
        asyncio, "sleep", lambda seconds: sleep(sleep_durations.append(seconds) or 0)
    )

    def reply(*_):
        if len(server.bodies) == 1:
            raise HttpError(429, "slow down", {"Retry-After": "300"})
        return "fine"

    with LoopbackServer(reply) as server:
        generate_replies(server, name=name)
    assert 200 < max(sleep_durations) <= 300


def test_concurrency_adapts_to_the_server_limit():
    with LoopbackServer(max_concurrency=4, delay=0.01) as server:
        assert len(run_with_model(server.url, make_concurrent_action(96), attempts=2)) == 96
    # After the initial burst, few requests are rejected.
    assert 0 < server.failure_counts["overloaded"] < 96 * 2


@parametrize_routes
@pytest.mark.parametrize("status", [401, 404])
def test_an_invalid_key_or_name_raises_bad_input_without_retries(name, status):
    with make_failing_server(status, "no\nway") as server, pytest.raises(BadInput) as raised:
        generate_replies(server, name=name)
    assert "\n" not in str(raised.value)
    assert len(server.bodies) == 1


def test_an_exhausted_quota_stops_the_run():
    with make_failing_server(429, "insufficient_quota") as server, pytest.raises(RunStoppedError):
        generate_replies(server)
    assert len(server.bodies) == 1


def test_an_unknown_provider_is_bad_input_and_prints_nothing(capfd):
    with LoopbackServer() as server, pytest.raises(BadInput, match="use openai/Qwen/Qwen3"):
        generate_replies(server, name="Qwen/Qwen3")
    assert (server.paths, capfd.readouterr().out) == ([], "")


def test_a_missing_key_is_bad_input(monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    with LoopbackServer() as server, pytest.raises(BadInput, match="key"):
        generate_replies(server, name="anthropic/claude-sonnet-4-5")


@pytest.mark.parametrize(
    "option", ["api_base=localhost:8000", "api_key=k", 'extra={"api_key":"k"}', "extra=[1]"]
)
def test_an_invalid_option_is_bad_input(option):
    with pytest.raises(BadInput, match=option.partition("=")[0]):
        Registry().create_plugin(Model, f"{DIRECT_MODEL},{option}")


@parametrize_routes
def test_an_unreachable_endpoint_is_an_infrastructure_error(name, unreachable_url):
    with pytest.raises(InfrastructureError):
        run_with_model(unreachable_url, make_concurrent_action(1), name, attempts=1000)


def test_a_server_that_hangs_times_out():
    with LoopbackServer(delay=2) as server, pytest.raises(InfrastructureError, match="no response"):
        generate_replies(server, timeout=0.05, attempts=3)


@pytest.mark.parametrize("kind", FAULT_KINDS)
def test_feature_detection_raises_during_an_outage(kind):
    # Support for likelihoods is read from the model list, which has no choices to be faulty.
    affects_model_list = kind not in ("no_choices", "null_content")
    with LoopbackServer(fault_rate=1, fault_kinds=(kind,)) as server:
        for feature in ("tools", "logprobs", *["likelihoods"] * affects_model_list):
            with pytest.raises(InfrastructureError):
                run_with_model(
                    server.url, lambda model, f=feature: model.supports_feature(f), attempts=1
                )


def test_a_task_uses_one_replica_regardless_of_url_order():
    def count_requests_by_task(server):
        return Counter(int(body["messages"][0]["content"]) % 12 for body in server.bodies)

    with LoopbackServer() as first_server, LoopbackServer() as second_server:
        run_with_model(f"{first_server.url} {second_server.url}", make_concurrent_action(24))
        run_with_model(f"{second_server.url}/ {first_server.url}", make_concurrent_action(24))
    assert sorted(
        [*count_requests_by_task(first_server), *count_requests_by_task(second_server)]
    ) == list(range(12))


def test_tasks_fail_over_from_an_unreachable_replica(unreachable_url):
    with LoopbackServer() as server:
        assert (
            len(run_with_model(f"{unreachable_url} {server.url}", make_concurrent_action(24))) == 24
        )


@parametrize_routes
def test_the_key_is_read_from_the_environment_and_redacted_in_errors(name, monkeypatch):
    monkeypatch.setenv("SERVER_API_KEY", "right-and-private")
    with LoopbackServer(key="right-and-private") as server:
        assert generate_replies(server, name=name, key_variable="SERVER_API_KEY")
        monkeypatch.setenv("SERVER_API_KEY", "wrong-and-private")
        with pytest.raises(BadInput, match="Incorrect API key") as raised:
            generate_replies(server, name=name, key_variable="SERVER_API_KEY")
    assert "private" not in str(raised.value)


def test_no_authorization_header_is_sent_without_a_key():
    with LoopbackServer() as server:
        generate_replies(server)
    assert "Authorization" not in server.headers[0]


def test_litellm_is_imported_lazily_contacts_only_the_endpoint_and_prints_nothing(tmp_path):
    program = """
import asyncio, os, sys
from si2ca.core.interfaces.model_probes import GREETING_PROBE
from si2ca.core.plugin_loading.registry import Registry
from si2ca import Model

def exit_on_external_connection(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo") and "127.0.0.1" not in str(arguments):
        print(event, arguments, flush=True)
        os._exit(1)

async def main():
    names = ("openai/meta-llama/Llama-3", "lm_studio/llama-3")
    models = [Registry().create_plugin(Model, name, api_base=sys.argv[1]) for name in names]
    for model, needs_litellm in zip(models, (False, True)):
        (reply,) = await model.generate(GREETING_PROBE, range(1))
        assert model.compute_price(reply.usage) is None
        assert ("litellm" in sys.modules) == needs_litellm
        await model.close()
    assert "FROM_DOTENV" not in os.environ

sys.addaudithook(exit_on_external_connection)
asyncio.run(main())
"""
    (tmp_path / ".env").write_text("FROM_DOTENV=1")
    with LoopbackServer(reports_usage=False, fault_rate=0.5) as server:
        command = [sys.executable, "-c", program, server.url]
        process = subprocess.run(command, cwd=tmp_path, env={}, capture_output=True, text=True)
    assert (process.stdout, process.stderr, process.returncode) == ("", "", 0)
    assert set(server.paths) == {"/v1/chat/completions"}


def test_the_malicious_releases_cannot_be_installed():
    project = tomllib.loads((Path(__file__).parents[4] / "pyproject.toml").read_text())["project"]
    (litellm,) = (r for r in map(Requirement, project["dependencies"]) if r.name == "litellm")
    assert not list(litellm.specifier.filter(["1.82.7", "1.82.8"]))


def test_a_secret_in_an_unreachable_url_is_not_written_to_disk(tmp_path):
    with LoopbackServer() as server:
        url = server.url.replace("/v1", "/CANARY/v1")
    options = {"model": "openai/scripted,attempts=1", "limit": 1, "out": tmp_path}
    assert si2ca.curate("starter", api_base=url, **options).errors == 1
    assert not any(b"CANARY" in file.read_bytes() for file in tmp_path.iterdir())
    with pytest.raises(BadInput, match="cannot have a query"):
        si2ca.curate("starter", api_base=f"{url}?token=CANARY", **options)


@pytest.mark.parametrize("no_proxy", ["", "127.0.0.1"])
def test_http_proxy_is_used_unless_no_proxy_lists_the_server(monkeypatch, no_proxy):
    with LoopbackServer() as server, LoopbackServer() as proxy:
        handle_request = proxy.handle_request
        proxy.handle_request = lambda url, body: handle_request(urlsplit(url).path, body)
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", no_proxy)
        generate_replies(server)
    assert (len(server.bodies), len(proxy.bodies)) == ((1, 0) if no_proxy else (0, 1))


def test_proxy_settings_are_not_cached_across_models(monkeypatch):
    with LoopbackServer() as server, LoopbackServer() as proxy:
        handle_request = proxy.handle_request
        proxy.handle_request = lambda url, body: handle_request(urlsplit(url).path, body)
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        for no_proxy in ("", "127.0.0.1"):
            monkeypatch.setenv("no_proxy", no_proxy)
            generate_replies(server)
    assert (len(server.bodies), len(proxy.bodies)) == (1, 1)


def test_the_key_of_an_https_endpoint_is_not_sent_to_the_proxy(monkeypatch, unreachable_url):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("https_proxy", f"127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("OPENAI_API_KEY", "a-key-for-tests")
        with pytest.raises(InfrastructureError):
            run_with_model(
                unreachable_url.replace("http", "https"),
                make_concurrent_action(1),
                attempts=1,
                timeout=0.2,
            )
        with proxy.accept()[0] as connection:
            received = connection.recv(4096)
    assert received.startswith(b"CONNECT") and b"a-key-for-tests" not in received


def test_an_unencodable_password_is_rejected_and_omitted_from_the_error(unreachable_url):
    with pytest.raises(BadInput, match=r"^the endpoint or proxy URL is invalid"):
        run_with_model(
            unreachable_url.replace("//", "//user:p%E2%82%ACss@"), make_concurrent_action(1)
        )
