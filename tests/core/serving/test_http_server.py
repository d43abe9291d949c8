import asyncio
import base64
import os
import signal

import aiohttp
import pytest
from aiohttp import web

from si2ca import BadInput
from si2ca.core.events import add_listener
from si2ca.core.serving.http_server import (
    make_json_response,
    open_server,
    read_json,
    serve_until_stopped,
)
from si2ca.core.serving.options import TOKEN_VARIABLE, ServerOptions

TOKEN = "0123456789abcdef"
BASIC_CREDENTIALS = base64.b64encode(f"user:{TOKEN}".encode()).decode()


async def echo_body(request):
    body = await read_json(request)
    if "fail" in body:
        raise RuntimeError("private detail")
    return make_json_response(body)


def send_request(path="/echo", data=b"{}", headers=None, **options):
    async def run_exchange():
        server = open_server([web.post("/echo", echo_body)], ServerOptions(port=0, **options))
        async with server as url, aiohttp.ClientSession() as session:
            response = await session.post(url + path, data=data, headers=headers)
            return response.status, await response.json()

    return asyncio.run(run_exchange())


def test_an_address_other_than_loopback_is_refused_without_a_token(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    with pytest.raises(BadInput, match=TOKEN_VARIABLE):
        send_request(host="0.0.0.0")


@pytest.mark.parametrize(
    ("path", "headers", "expected_status"),
    [
        ("/echo", {}, 401),
        ("/echo", {"Authorization": "Bearer wrong"}, 401),
        ("/token/wrong/echo", {}, 401),
        ("/echo", {"Authorization": f"Bearer {TOKEN}"}, 200),
        ("/echo", {"Authorization": f"Basic {BASIC_CREDENTIALS}"}, 200),
        ("/echo", {"X-Api-Key": TOKEN, "Host": "trainer.example"}, 200),
        (f"/token/{TOKEN}/echo", {"Authorization": "Bearer unused"}, 200),
        (f"/echo?token={TOKEN}", {}, 200),
    ],
)
def test_the_token_is_accepted_in_a_header_or_the_url(monkeypatch, path, headers, expected_status):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    assert send_request(path, headers=headers)[0] == expected_status


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "https://a.example"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "a.example:80"}],
)
def test_requests_from_web_pages_are_rejected(headers):
    assert send_request(headers=headers)[0] == 403


def test_an_oversized_body_is_rejected_with_or_without_a_declared_length():
    async def generate_chunks():
        for _ in range(17):
            yield b" " * 65536

    for data in (b"{}".ljust(2**20 + 1), generate_chunks()):
        status, body = send_request(data=data, max_body_mb=1)
        assert status == 413
        assert "--max-body-mb 1" in body["error"]["message"]


def test_errors_are_json_and_hide_internal_details():
    assert send_request(data=b"[1]")[0] == send_request(data=b"{")[0] == 400
    assert send_request("/missing")[0] == 404
    status, body = send_request(data=b'{"fail": 1}')
    assert status == 500
    assert "private" not in str(body)


def test_a_byte_order_mark_and_lone_surrogates_are_accepted():
    assert send_request(data=b'\xef\xbb\xbf{"text": "a\\ud800"}') == (200, {"text": "a?"})


def test_sigterm_lets_a_request_in_progress_finish():
    async def stop_server(request):
        await request.read()
        os.kill(os.getpid(), signal.SIGTERM)
        await asyncio.sleep(0.05)
        return make_json_response("finished")

    async def run_exchange():
        urls = asyncio.Queue()
        with add_listener(lambda _, fields: urls.put_nowait(fields["url"])):
            server = asyncio.create_task(
                serve_until_stopped([web.post("/stop", stop_server)], ServerOptions(port=0))
            )
        url = await urls.get()
        async with aiohttp.ClientSession() as session, session.post(f"{url}/stop") as response:
            assert await response.json() == "finished"
        assert await server == url

    asyncio.run(run_exchange())
