"""A scripted OpenAI-compatible server on the loopback interface, for tests and benchmarks.

    with LoopbackServer(lambda body, seed: "hello", fault_rate=0.2) as server:
        curate(..., model="openai/scripted", api_base=server.url)
    server.bodies, server.tokens

`reply(body, seed)` is called for each choice, where choice i gets the request's seed plus i. It
returns text or a dict of message fields, or raises `HttpError`. An optional `logprobs` field holds
one {token: logprob} dict per token. The server counts tokens, simulates a prefix cache and injects
faults deterministically.
"""

import hashlib
import json
import random
import re
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULT_KINDS = ("429", "500", "cut", "truncated", "empty", "not_json", "no_choices", "null_content")
CACHE_BLOCK_SIZE = 16

split_tokens = re.compile(r" ?[^\W\d]{1,8}|\d{1,3}| ?[^\w\s]{1,2}|\s+").findall
"""Splits code and prose into about as many tokens as a real tokenizer does."""


class HttpError(Exception):
    """Makes the server respond with an HTTP error."""

    def __init__(self, status, message, headers=None):
        self.status, self.message, self.headers = status, message, headers or {}


def get_message_text(message):
    """Return a message's content as text, whether it is a string or a list of parts."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _get_full_text(message):
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    return (
        reasoning + get_message_text(message) + "".join(c["name"] + c["arguments"] for c in calls)
    )


def _apply_chat_template(body):
    """Render the request's tools and messages as a list of prompt segments."""
    segments = [json.dumps(body["tools"])] if body.get("tools") else []
    segments += [f"<{m['role']}>\n{_get_full_text(m)}\n</>\n" for m in body["messages"]]
    if body.get("continue_final_message"):
        segments[-1] = segments[-1].removesuffix("\n</>\n")
    elif body.get("add_generation_prompt", True):
        segments.append("<assistant>\n")
    return segments


@dataclass
class LoopbackServer:
    reply: object = lambda body, seed: f"reply {seed}"
    delay: float = 0
    """Latency in seconds per request. A prompt is cached only after its request completes."""
    fault_rate: float = 0
    """The fraction of requests that fail, determined by `fault_seed`, the body and the attempt."""
    fault_seed: int = 0
    fault_kinds: tuple = FAULT_KINDS
    ignored_fields: tuple = ()
    """Request fields that are silently ignored."""
    rejected_fields: tuple = ()
    """Request fields that are rejected with HTTP 400."""
    context_size: int | None = None
    max_concurrency: int | None = None
    """Maximum concurrent requests; further requests get HTTP 429."""
    key: str | None = None
    owned_by: str = "scripted"
    """The `owned_by` value in /v1/models. `vllm` and `sglang` enable their scoring routes."""
    root: str | None = None
    """The checkpoint path in /v1/models, as vLLM reports it."""
    reports_usage: bool = True
    tokenize: object = split_tokens
    logprob: object = lambda token: -len(token) / 10
    """The log-probability of a prompt token."""

    bodies: list = field(default_factory=list, init=False)
    """The body of every chat request received, including failed ones."""
    headers: list = field(default_factory=list, init=False)
    paths: list = field(default_factory=list, init=False)
    tokens: Counter = field(default_factory=Counter, init=False)
    """Counts of `prompt`, `cached` and `generated` tokens, and of successful `requests`."""
    failure_counts: Counter = field(default_factory=Counter, init=False)
    peak_concurrency: int = field(default=0, init=False)

    def __enter__(self):
        self._lock = threading.Lock()
        self._attempts, self._cache, self._token_cache, self._vocabulary = Counter(), set(), {}, {}
        self._in_flight = 0
        self._http = _HttpServer(("127.0.0.1", 0), _Handler)
        self._http.loopback_server = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def sample_fault(self, raw_body):
        if not self.fault_rate:
            return None
        with self._lock:
            body_hash = hashlib.blake2b(raw_body).hexdigest()
            self._attempts[body_hash] += 1
            rng = random.Random(f"{self.fault_seed} {body_hash} {self._attempts[body_hash]}")
            kind = rng.choice(self.fault_kinds) if rng.random() < self.fault_rate else None
            self.failure_counts.update([kind] if kind else [])
            return kind

    def handle_request(self, path, body):
        if path == "/v1/models":
            model = {
                "id": "scripted",
                "owned_by": self.owned_by,
                "root": self.root,
                "max_model_len": self.context_size,
            }
            return {"object": "list", "data": [model]}
        if path == "/v1/chat/completions":
            with self._lock:
                self._in_flight += 1
                self.peak_concurrency = max(self.peak_concurrency, self._in_flight)
                is_overloaded = (
                    self.max_concurrency is not None and self._in_flight > self.max_concurrency
                )
                self.failure_counts.update(["overloaded"] * is_overloaded)
            try:
                if is_overloaded:
                    raise HttpError(429, "too many concurrent requests", {"Retry-After": "0"})
                return self._complete_chat(body)
            finally:
                with self._lock:
                    self._in_flight -= 1
        if path == "/tokenize" and self.owned_by in ("vllm", "sglang"):
            ids = [self._get_token_id(token) for token in self._tokenize_prompt(body)]
            return {"tokens": ids, "count": len(ids), "max_model_len": self.context_size}
        if (path, self.owned_by) in (("/v1/completions", "vllm"), ("/generate", "sglang")):
            return self._score_prompt(body)
        raise HttpError(404, "Not Found")

    def _get_token_id(self, token):
        with self._lock:
            return self._vocabulary.setdefault(token, len(self._vocabulary))

    def _tokenize_prompt(self, body):
        for message in body["messages"]:
            for call in message.get("tool_calls") or ():
                try:
                    dict(**json.loads(call["function"]["arguments"]))
                except (ValueError, TypeError):
                    raise HttpError(400, "a tool call's arguments are not a JSON object") from None
        tokens = []
        for segment in _apply_chat_template(body):
            if segment not in self._token_cache:
                self._token_cache[segment] = self.tokenize(segment)
            tokens += self._token_cache[segment]
        return tokens

    def _check_context_size(self, prompt_tokens, reply_tokens):
        if self.context_size is not None and prompt_tokens + reply_tokens > self.context_size:
            raise HttpError(
                400,
                f"This model's maximum context length is {self.context_size} tokens. "
                f"You asked for {prompt_tokens} in the messages "
                f"and {reply_tokens} in the completion.",
            )

    def _complete_chat(self, body):
        for name in self.rejected_fields:
            if name in body:
                raise HttpError(400, f"Unsupported parameter: '{name}'")
        body = {name: value for name, value in body.items() if name not in self.ignored_fields}
        prompt = self._tokenize_prompt(body)
        self._check_context_size(len(prompt), body.get("max_tokens") or 1)
        block_hashes = [0]
        for end in range(CACHE_BLOCK_SIZE, len(prompt) + 1, CACHE_BLOCK_SIZE):
            block_hashes.append(hash((block_hashes[-1], *prompt[end - CACHE_BLOCK_SIZE : end])))
        cached = CACHE_BLOCK_SIZE * len(self._cache.intersection(block_hashes[1:]))
        time.sleep(self.delay)
        choices = [self._build_choice(body, index) for index in range(body.get("n") or 1)]
        generated = sum(
            len(self.tokenize(_get_full_text(choice["message"]))) + 1 for choice in choices
        )
        with self._lock:
            self._cache.update(block_hashes[1:])
            self.tokens.update(requests=1, prompt=len(prompt), cached=cached, generated=generated)
        response = {"id": "1", "object": "chat.completion", "created": 1, "model": body["model"]}
        if self.reports_usage:
            response["usage"] = {
                "prompt_tokens": len(prompt),
                "completion_tokens": generated,
                "total_tokens": len(prompt) + generated,
                "prompt_tokens_details": {"cached_tokens": cached},
            }
        return response | {"choices": choices}

    def _build_choice(self, body, index):
        scripted_reply = self.reply(body, body.get("seed", 0) + index)
        message = {"role": "assistant"} | (
            {"content": scripted_reply} if isinstance(scripted_reply, str) else scripted_reply
        )
        logprobs = message.pop("logprobs", None)
        finish_reason = message.pop(
            "finish_reason", "tool_calls" if message.get("tool_calls") else "stop"
        )
        choice = {"index": index, "message": message, "finish_reason": finish_reason}
        if body.get("logprobs"):
            logprobs = logprobs or [
                {token: -0.1} for token in self.tokenize(get_message_text(message))
            ]
            ranked = [
                [{"token": t, "logprob": p[t]} for t in sorted(p, key=p.get, reverse=True)]
                for p in logprobs
            ]
            choice["logprobs"] = {"content": [top[0] | {"top_logprobs": top} for top in ranked]}
        return choice

    def _score_prompt(self, body):
        ids = body["prompt" if self.owned_by == "vllm" else "input_ids"]
        self._check_context_size(len(ids), 0)
        with self._lock:
            texts = list(self._vocabulary)
            self.tokens.update(requests=1, prompt=len(ids))
        scored = [(self.logprob(texts[token]), token) for token in ids]
        if self.owned_by == "sglang":
            (_, first), *rest = scored[body["logprob_start_len"] :]
            logprobs = [[None, first, None], *([p, token, None] for p, token in rest)]
            counts = {"prompt_tokens": len(ids), "completion_tokens": 0, "cached_tokens": 0}
            return {"text": "", "meta_info": counts | {"input_token_logprobs": logprobs}}
        logprobs = [None, *({token: {"logprob": p, "rank": 1}} for p, token in scored[1:])]
        return {
            "choices": [{"index": 0, "text": " ", "prompt_logprobs": logprobs}],
            "usage": {"prompt_tokens": len(ids), "completion_tokens": 1},
        }


class _HttpServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(*arguments)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server = self.server.loopback_server
        raw_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(raw_body or "{}")
        server.paths.append(self.path)
        server.headers.append(self.headers)
        if self.path.endswith("/chat/completions"):
            server.bodies.append(body)
        try:
            authorization = self.headers.get("Authorization", "")
            if server.key is not None and authorization != f"Bearer {server.key}":
                raise HttpError(
                    401, f"Incorrect API key provided: {authorization.removeprefix('Bearer ')}"
                )
            if fault := server.sample_fault(raw_body):
                self._send_fault(fault)
            else:
                self._send_text(json.dumps(server.handle_request(self.path, body)))
        except HttpError as http_error:
            error = {"error": {"message": http_error.message, "code": http_error.status}}
            self._send_text(json.dumps(error), http_error.status, http_error.headers)

    do_GET = do_POST

    def _send_fault(self, kind):
        if kind.isdigit():
            raise HttpError(int(kind), "a scripted fault", {"Retry-After": "0"})
        self.close_connection = kind in ("cut", "truncated")
        if kind == "truncated":
            self._send_text('{"choices": [', headers={"Content-Length": 999})
        elif kind == "null_content":
            choice = {"message": {"role": "assistant", "content": None}, "finish_reason": "stop"}
            self._send_text(json.dumps({"choices": [choice]}))
        elif kind != "cut":
            self._send_text(
                {"empty": "", "not_json": "<html>", "no_choices": '{"choices": []}'}[kind]
            )

    def _send_text(self, text, status=200, headers=None):
        self.send_response(status)
        default_headers = {"Content-Type": "application/json", "Content-Length": len(text)}
        for name, value in (default_headers | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
