"""A Chat Completions server with fixed replies, for trying the application without a model."""

import json
import re
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle

from threadstore import estimate_tokens, passages

SECONDS_PER_WORD = 0.03
TITLE_WORD_COUNT = 6
REPLIES = cycle(
    [
        "This reply is **scripted**, but everything around it is real. Try these:\n\n"
        "1. Send `long`, then reload the page or press **Stop** while the reply streams.\n"
        "2. Sign in from a second browser, and watch it follow.\n"
        "3. Regenerate this reply, or edit your message.",
        "A reply belongs to its thread, so it outlives the request that started it:\n\n"
        "```python\nrun = await thread.start_run(generate_reply, question)\n```\n\n"
        "Any worker can then stream or cancel the run.",
        "Nothing is overwritten here.\n\n| Action | Result |\n|---|---|\n"
        "| Regenerate | A new reply, beside the old one |\n| Edit | A new branch |\n"
        "| Compaction | A summary for the model, and the same transcript for you |",
    ]
)
LONG_REPLY = "\n\n".join(
    f"**Paragraph {number} of 50.** This reply is long, so that you have time to stop it, reload the page "
    "or open a second device."
    for number in range(1, 51)
)


def choose_reply(request: dict) -> str:
    """Return the text for a chat request, which is streamed, or for a title or summary request."""
    prompt = " ".join(passage.text for passage in passages(request["messages"][-1]))
    if request.get("stream"):
        return LONG_REPLY if prompt.strip().lower() == "long" else next(REPLIES)
    if prompt.startswith("Write a title") and (question := re.search(r"<user>\n(.+)", prompt)):
        return " ".join(question[1].split()[:TITLE_WORD_COUNT])
    return "This is a scripted summary. A real model would describe the earlier messages here."


class CompletionHandler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message = {"role": "assistant", "content": choose_reply(request)}
        usage = {
            "prompt_tokens": sum(map(estimate_tokens, request["messages"])),
            "completion_tokens": estimate_tokens(message),
        }
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if request.get("stream") else "application/json")
        self.end_headers()
        if not request.get("stream"):
            choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
            self.wfile.write(json.dumps({"model": "scripted", "choices": choices, "usage": usage}).encode())
            return
        with suppress(ConnectionError):  # Stopping a reply closes the connection.
            self.write_chunk({"delta": {"role": "assistant"}})
            for word in re.findall(r"\s*\S+", message["content"]):
                time.sleep(SECONDS_PER_WORD)
                self.write_chunk({"delta": {"content": word}})
            self.write_chunk({"delta": {}, "finish_reason": "stop"}, usage=usage)
            self.wfile.write(b"data: [DONE]\n\n")

    def write_chunk(self, choice: dict, usage: dict | None = None) -> None:
        chunk = {"object": "chat.completion.chunk", "model": "scripted", "usage": usage}
        self.wfile.write(f"data: {json.dumps(chunk | {'choices': [{'index': 0} | choice]})}\n\n".encode())

    def log_message(self, *_: object) -> None:
        pass


def start_scripted_model() -> str:
    """Serve the model on loopback until this process exits, and return its base URL."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), CompletionHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"
