"""Has a coding agent take two turns against a server, and prints what happened as JSON.

Its arguments are the agent's program and the server's address. The model is too small to call a tool,
so a relay adds a grammar to each request that dictates the answer. It changes nothing else.
"""

import http.client
import http.server
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

PROGRAM, SERVER = sys.argv[1:]
# What the tool prints is not in its command, so it reaches the server only if the tool has run.
COMMAND, OUTPUT, LAST_WORDS = "echo result-$((6 * 7))", "result-42", "All is done."
SHELLS = {"exec_command": {"cmd": COMMAND}, "bash": {"command": COMMAND, "description": "Prints"}}

seen = {"requests": [], "refusals": [], "ran_the_tool": False, "turns_finished": 0}


def dictated(request):
    names = [tool.get("function", tool).get("name") for tool in request.get("tools", [])]
    shell = next((name for name in names if name in SHELLS), None)
    if shell is None or OUTPUT in json.dumps(request):
        return LAST_WORDS
    arguments = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in SHELLS[shell].items())
    return f"I will look.\n\n<tool_call>\n<function={shell}>\n{arguments}</function>\n</tool_call>"


class Relay(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.relay(None)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        seen["ran_the_tool"] |= OUTPUT in json.dumps(request)
        grammar = "root ::= " + json.dumps(dictated(request))
        self.relay(json.dumps({**request, "grammar": grammar}), has_tools=bool(request.get("tools")))

    def do_CONNECT(self):
        """The agent has the relay for its proxy too, so it reaches no other host."""
        self.send_error(403)

    def relay(self, body, has_tools=False):
        connection = http.client.HTTPConnection(SERVER)
        connection.request(self.command, self.path, body)
        reply = connection.getresponse()
        text = reply.read().decode()
        if reply.status != 200:
            seen["refusals"].append(f"{self.path}: {text}")
        elif has_tools:
            count = lambda name: int(re.findall(rf'"(?:{name})":(\d+)', text)[-1])
            seen["requests"].append(
                {"prompt": count("input_tokens|prompt_tokens"), "cached": count("cached_tokens")}
            )
        self.send_response(reply.status)
        self.send_header("content-type", reply.headers["content-type"])
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def configure_codex(home, url):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        'model = "local"\nmodel_provider = "plateau"\n\n'
        f'[model_providers.plateau]\nname = "plateau"\nbase_url = "{url}/v1"\n'
    )
    return [["exec", "Look around."], ["exec", "resume", "--last", "Thank you."]]


def configure_opencode(home, url):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {"local": {}},
    }
    settings = {"model": "plateau/local", "provider": {"plateau": provider}}
    (home / "project/opencode.json").write_text(json.dumps(settings))
    return [["run", "Look around."], ["run", "--continue", "Thank you."]]


relay = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Relay)
threading.Thread(target=relay.serve_forever, daemon=True).start()
url = f"http://127.0.0.1:{relay.server_port}"
# Codex does not set up its sandbox in a home under /tmp.
with tempfile.TemporaryDirectory(dir=Path.cwd(), ignore_cleanup_errors=True) as folder:
    home = Path(folder)
    subprocess.run(["git", "init", "--quiet", home / "project"], check=True)
    environment = {"PATH": os.environ["PATH"], "HOME": folder, "HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1"}
    configure = configure_codex if PROGRAM.endswith("codex") else configure_opencode
    for arguments in configure(home, url):
        ran = subprocess.run(
            [PROGRAM, *arguments],
            cwd=home / "project",
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            timeout=300,
            check=False,
        )
        seen["turns_finished"] += ran.returncode == 0 and LAST_WORDS in ran.stdout
print(json.dumps(seen))
