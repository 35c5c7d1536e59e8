"""A service with an API of its own. usage: own_service.py PORT leak|flaky|flat|cache|fail|ring, or PORT load COUNT"""

import collections
import json
import sys
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PORT, FAULT = int(sys.argv[1]), sys.argv[2]
audit, by_text = [], {}
ring = collections.deque((bytes(200) for _ in range(500_000 if FAULT == "ring" else 0)), maxlen=500_000)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        status, reply = self.answer(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def answer(self, body):
        if self.path != "/embed?v=2":
            return 404, {"detail": "no such route"}
        text = json.loads(body)["text"]
        if FAULT == "leak":
            audit.append(bytes(5000))
        elif FAULT == "flaky":
            audit.append(bytes(5000))
            if len(audit) % 300 == 0:
                return 503, {"detail": "busy"}
        elif FAULT == "cache":
            by_text.setdefault(text, bytes(5000))
        elif FAULT == "ring":
            ring.append(bytes(200))
        elif FAULT == "fail":
            audit.append(None)
            if len(audit) > 20:
                return 500, {"detail": f"out of device memory for {text}"}
        return 201, [len(text)]


if FAULT == "load":
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(int(sys.argv[3])):
        opener.open(f"http://127.0.0.1:{PORT}/embed?v=2", b'{"text": "a"}').read()
else:
    ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever(poll_interval=0.9)
