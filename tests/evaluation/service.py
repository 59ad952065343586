"""An OpenAI-compatible service on loopback, which answers as a test tells it to."""

import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Raw:
    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)
    seconds_a_byte: float = 0


def error(status, message, headers=None, **fields):
    return Raw(status, {"error": {"message": message, **fields}}, headers or {})


def rate_limit():
    return error(429, "Rate limit reached", {"retry-after-ms": "1"}, code="rate_limit_exceeded")


def said(text, top=None, finish_reason="stop", refusal=None, **parts):
    logprobs = top and {"content": [{"top_logprobs": [{"token": t, "logprob": p} for t, p in top.items()]}]}
    message = {"role": "assistant", "content": text, "refusal": refusal} | parts
    return Raw(
        200, {"choices": [{"message": message, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}]}
    )


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._send(self.server.files.get(self.path) or Raw(200, {"data": self.server.models}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self._send(self.server.reply(request))

    def _send(self, raw):
        self.server.keys.add(self.headers["Authorization"])
        self.server.headers.update(self.headers.values())
        body = raw.body.encode() if isinstance(raw.body, str) else json.dumps(raw.body).encode()
        self.send_response(raw.status)
        for name, value in ({"Content-Type": "application/json", "Content-Length": len(body)} | raw.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        for part in (body[at : at + 1] for at in range(len(body))) if raw.seconds_a_byte else [body]:
            self.wfile.write(part)
            time.sleep(raw.seconds_a_byte)

    def log_message(self, *_):
        pass


class Service(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.keys, self.models, self.files = [], set(), [], {}
        self.headers = set()
        self.reply = lambda request: said("")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """A client that has timed out is gone when its reply comes."""
