"""A server with one fault: mock_server.py PORT FAULT. A number is the bytes to keep for each request."""

import json
import signal
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

PORT, FAULT = int(sys.argv[1]), sys.argv[2]
kept = []
log = bytes(1 << 14)
chain = None
OVERHEAD = bytes(sys.getsizeof((0, 0)) + sys.getsizeof(b""))


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": "mock"}]}))

    def do_POST(self):
        global log
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if FAULT.isdigit():
            return self.answer(request, keeping=int(FAULT))
        kept.append(bytes(20_000) if FAULT == "leak" else None)
        if FAULT == "doubling" and len(kept) << 14 > len(log):
            log = bytes(2 * len(log))
        if FAULT == "hang" and len(kept) > 12:
            signal.pause()
        if FAULT == "dry" and len(kept) > 12:
            return self.reply(500, json.dumps({"error": {"message": "no free KV space"}}))
        self.answer(request)

    def answer(self, request, keeping=0):
        global chain
        if keeping:
            chain = (chain, bytes(max(keeping - len(OVERHEAD), 0)))
        answer = json.dumps({"choices": [{"text": "a", "finish_reason": "length"}]})
        self.reply(200, f"data: {answer}\n\n" if request["stream"] else answer)


HTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
