"""A stdio server that is built on no SDK. Its argument is a JSON object of its habits."""

import json
import sys

habits = json.loads(sys.argv[1])
pages = habits.get("pages", {"null": {"tools": [{"name": "get", "inputSchema": {}}]}})


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(params):
    given = params["arguments"]
    if "add" in given:
        pages["null"]["tools"].append({"name": given["add"], "inputSchema": {}})
        if not habits.get("declares"):
            send(method="notifications/tools/list_changed")
    if "progress" in given:
        token = params["_meta"]["progressToken"]
        send(method="notifications/progress", params={"progressToken": token, **given["progress"]})
    while given.get("endless"):
        sys.stdout.write("x" * 4096)
    said = {"result": {"content": [{"type": "text", "text": params["name"]}]}}
    return given.get("answer", said)


for line in sys.stdin:
    asked = json.loads(line)
    method, params = asked["method"], asked.get("params") or {}
    answer = {"error": {"code": -32602, "message": "No"}}
    if method == "server/discover" and habits.get("probe") == "exits":
        sys.exit("Unknown method")
    if "id" not in asked or (method == "server/discover" and habits.get("probe") == "ignored"):
        continue
    if method == "initialize":
        hello = {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {"listChanged": habits.get("declares", False)}},
            "serverInfo": {"name": "raw", "version": "1"},
        }
        answer = {"result": hello | habits.get("hello", {})}
    elif method == "tools/list" and (cursor := json.dumps(params.get("cursor"))) in pages:
        answer = {"result": pages[cursor]}
        if habits.get("grows"):
            pages["null"] = {"tools": [*pages["null"]["tools"], {"name": "late"}]}
    elif method == "tools/call":
        answer = call(params)
    send(id=asked["id"], **answer)
