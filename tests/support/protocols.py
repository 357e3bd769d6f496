"""Strict loopback servers for the other protocols. Each is used as `Provider` is.

A server signs the reasoning that it sends, and refuses any that it did not sign. `Say.finish` is
in the words of Chat Completions, or else is sent as it is.
"""

from __future__ import annotations

import json
import re
import secrets
from base64 import b64decode, b64encode
from itertools import count, pairwise
from typing import Any

from retinue.models import AnthropicModel, GeminiModel, OpenAIResponsesModel
from tests.support.provider import KEY, TOOL_NAME, Body, Provider, Received, Say, event, words


def typed(kind: str, /, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})


def _arguments(call: Any) -> str:
    return json.dumps(call.arguments) if call.raw is None else call.raw


def _check_tools(tools: list[Body], schema: str) -> None:
    assert len({tool["name"] for tool in tools}) == len(tools), "two tools share a name"
    for tool in tools:
        assert TOOL_NAME.fullmatch(tool["name"]), f"bad tool name {tool['name']!r}"
        assert tool[schema]["type"] == "object", "parameters are not an object"


class _Signing(Provider):
    model_class: Any

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.signed: dict[str, Any] = {}
        self._ids = count()

    def model(self, name: str = "test-model", **options: Any) -> Any:
        options = {"base_url": self.address, "api_key": self.key or KEY, **options}
        return self.model_class(name, **options)

    def sign(self, what: Any) -> str:
        signature = b64encode(secrets.token_bytes(12)).decode()
        self.signed[signature] = what
        return signature


class AnthropicProvider(_Signing):
    route = "v1/messages"
    model_class = AnthropicModel

    def given_key(self, headers: Any) -> str:
        return headers.get("x-api-key", "")

    def check(self, request: Received) -> None:
        body, turns = request.body, request.body["messages"]
        assert request.headers["anthropic-version"] and body["model"] and body["max_tokens"] > 0
        assert json.dumps(body).count('"cache_control"') <= 4, "too many cache marks"
        assert "tools" in body or "tool_choice" not in body, "tool_choice without tools"
        _check_tools([tool for tool in body.get("tools", ()) if "type" not in tool], "input_schema")
        roles = [turn["role"] for turn in turns]
        assert roles[0] == "user" and all(a != b for a, b in pairwise(roles)), (
            "roles do not alternate"
        )
        paused = turns[-1]["content"][-1]["type"] == "server_tool_use"
        assert roles[-1] == "user" or paused, "the last turn is the assistant's"
        asked: list[str] = []
        used: list[str] = []
        for turn in turns:
            blocks = turn["content"]
            assert blocks, "an empty turn"
            answered = [block.get("tool_use_id") for block in blocks[: len(asked)]]
            assert answered == asked, "results do not directly follow their calls"
            assert sum(block["type"] == "tool_result" for block in blocks) == len(asked)
            asked = [block["id"] for block in blocks if block["type"] == "tool_use"]
            used += asked
            for block in blocks:
                self._check_block(block)
        assert len(set(used)) == len(used), "a call id is used twice"
        for block in body.get("system", ()):
            self._check_block(block)

    def _check_block(self, block: Body) -> None:
        match block["type"]:
            case "text":
                assert block["text"].strip(), "a blank text block"
            case "thinking":
                signed = self.signed.get(block["signature"])
                assert signed == block["thinking"], "Invalid `signature` in `thinking` block"
            case "tool_use":
                assert re.fullmatch(r"[\w-]+", block["id"]) and TOOL_NAME.fullmatch(block["name"])
                assert isinstance(block["input"], dict), "input is not an object"
            case "tool_result":
                assert block.get("content") or not block.get("is_error"), "an empty error"
                for inner in block.get("content", ()):
                    self._check_block(inner)
            case "image" | "document":
                is_pdf = block["source"]["media_type"] == "application/pdf"
                assert is_pdf == (block["type"] == "document"), "media of the wrong type"
                assert b64decode(block["source"]["data"], validate=True)

    def render(self, reply: Say) -> bytes:
        blocks: list[tuple[Body, list[Body]]] = []
        if reply.reasoning:
            deltas = [{"type": "thinking_delta", "thinking": w} for w in words(reply.reasoning)]
            deltas.append({"type": "signature_delta", "signature": self.sign(reply.reasoning)})
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
        if reply.text:
            deltas = [{"type": "text_delta", "text": word} for word in words(reply.text)]
            blocks.append(({"type": "text", "text": ""}, deltas))
        for index, call in enumerate(reply.calls):
            text = _arguments(call)
            deltas = [{"type": "input_json_delta", "partial_json": p} for p in (text[:5], text[5:])]
            # The ids recur in every reply, as some gateways' do.
            start = {"type": "tool_use", "id": f"toolu_{index}", "name": call.name, "input": {}}
            blocks.append((start, deltas))
        usage = {"input_tokens": reply.input_tokens, "output_tokens": 1}
        events = [typed("message_start", message={"usage": usage}), typed("ping")]
        for index, (start, deltas) in enumerate(blocks):
            events.append(typed("content_block_start", index=index, content_block=start))
            events += [typed("content_block_delta", index=index, delta=each) for each in deltas]
            events.append(typed("content_block_stop", index=index))
        reasons = {None: "end_turn", "length": "max_tokens", "content_filter": "refusal"}
        stop = {"stop_reason": reasons.get(reply.finish, reply.finish)}
        events.append(
            typed("message_delta", delta=stop, usage={"output_tokens": reply.output_tokens})
        )
        return b"".join([*events, typed("message_stop")])


class ResponsesProvider(_Signing):
    route = "responses"
    model_class = OpenAIResponsesModel

    def check(self, request: Received) -> None:
        body, items = request.body, request.body["input"]
        assert body["model"] and body["store"] is False
        assert "tools" in body or "tool_choice" not in body, "tool_choice without tools"
        _check_tools([t for t in body.get("tools", ()) if t["type"] == "function"], "parameters")
        assert items[-1].get("role") == "user" or "output" in items[-1], "it ends on the assistant"
        unanswered: set[str] = set()
        used: set[str] = set()
        for before, item, after in zip([{}, *items], items, [*items[1:], {}], strict=False):
            if item["type"] == "reasoning":
                follower = self.signed.get(item["encrypted_content"])
                assert follower, "The encrypted content could not be verified"
                assert after.get("id") == follower, "provided without its required following item"
            elif item.get("id") in self.signed.values():
                assert before["type"] == "reasoning", (
                    "provided without its required 'reasoning' item"
                )
            if item["type"] == "function_call":
                assert TOOL_NAME.fullmatch(item["name"]), f"bad tool name {item['name']!r}"
                assert isinstance(json.loads(item["arguments"]), dict)
                assert 0 < len(item["call_id"]) <= 64 and item["call_id"] not in used, "bad call id"
                used.add(item["call_id"])
                unanswered.add(item["call_id"])
            elif item["type"] == "function_call_output":
                unanswered.remove(item["call_id"])
            elif item["type"] == "message":
                assert item["content"] and not unanswered, "an empty turn, or an open call"
        assert not unanswered, f"no result for {sorted(unanswered)}"

    def render(self, reply: Say) -> bytes:
        items: list[Body] = []
        if reply.text:
            part = {"type": "output_text", "text": reply.text, "annotations": []}
            phase = "commentary" if reply.calls else "final_answer"
            items.append(
                {"type": "message", "role": "assistant", "content": [part], "phase": phase}
            )
        for index, call in enumerate(reply.calls):
            named = {"call_id": f"call_{index}", "name": call.name}
            items.append({"type": "function_call", **named, "arguments": _arguments(call)})
        for item in items:
            item["id"] = f"item_{next(self._ids)}"
        if reply.reasoning:
            summary = [{"type": "summary_text", "text": reply.reasoning}]
            sealed = self.sign(items[0]["id"] if items else "nothing")
            thought = {"id": f"rs_{sealed}", "summary": summary, "encrypted_content": sealed}
            items.insert(0, {"type": "reasoning", **thought, "status": None})
        events = [typed("response.created", response={"status": "in_progress"})]
        for item in items:
            events.append(
                typed("response.output_item.added", item=item | {"encrypted_content": ""})
            )
            kind, text = {
                "reasoning": ("reasoning_summary_text", reply.reasoning),
                "message": ("output_text", reply.text),
                "function_call": ("function_call_arguments", item.get("arguments")),
            }[item["type"]]
            events += [typed(f"response.{kind}.delta", delta=word) for word in words(text)]
            events.append(typed("response.output_item.done", item=item))
        status = "incomplete" if reply.finish else "completed"
        reason = {"length": "max_output_tokens"}.get(reply.finish or "", reply.finish)
        usage = {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens}
        final = {"status": status, "usage": usage, "incomplete_details": {"reason": reason}}
        return b"".join([*events, typed(f"response.{status}", response=final | {"output": items})])


class GeminiProvider(_Signing):
    """It is as strict as Gemini 3, or as Gemini 2 for a model of that name."""

    route = "models/{model}:streamGenerateContent"
    model_class = GeminiModel

    def given_key(self, headers: Any) -> str:
        return headers.get("x-goog-api-key", "")

    def check(self, request: Received) -> None:
        body, turns, old = request.body, request.body["contents"], "gemini-2" in request.target
        assert request.target.endswith("alt=sse"), "it would not get events"
        assert not ("tools" in body and "responseMimeType" in body.get("generationConfig", ()))
        for tool in body.get("tools", ()):
            _check_tools(tool.get("functionDeclarations", []), "parametersJsonSchema")
        assert turns[0]["role"] == turns[-1]["role"] == "user", "it starts or ends on the model"
        asked: list[tuple[str, str | None]] = []
        for before, turn in pairwise([{"role": ""}, *turns]):
            parts = turn["parts"]
            assert parts and "model" not in {before["role"]} & {turn["role"]}, "a misplaced turn"
            results = [part["functionResponse"] for part in parts if "functionResponse" in part]
            assert [(r["name"], r.get("id")) for r in results] == asked, (
                "results do not match calls"
            )
            assert len(results) in (0, len(parts)), "results are mixed with other parts"
            for result in results:
                assert '"$ref":' not in json.dumps(result["response"]), "an unknown reference"
                assert not (old and "parts" in result), "this model takes no media in a result"
            calls = [part for part in parts if "functionCall" in part]
            asked = [(c["functionCall"]["name"], c["functionCall"].get("id")) for c in calls]
            assert all(TOOL_NAME.fullmatch(name) for name, _ in asked), "a bad tool name"
            assert old or not calls or "thoughtSignature" in calls[0], (
                "a thought_signature is missing"
            )
            for part in parts:
                what = part["functionCall"]["name"] if part in calls else part.get("text")
                signature = part.get("thoughtSignature")
                assert signature or what != "", "an empty part"
                if signature not in (None, "skip_thought_signature_validator"):
                    assert self.signed.get(signature) == (part in calls), (
                        "Corrupted thought signature"
                    )

    def render(self, reply: Say) -> bytes:
        parts: list[Body] = [{"text": word, "thought": True} for word in words(reply.reasoning)]
        parts += [{"text": word} for word in words(reply.text)]
        for index, call in enumerate(reply.calls):
            made = {"name": call.name, "args": call.arguments if call.raw is None else call.raw}
            parts.append({"functionCall": made | ({"id": f"g{index}"} if reply.reasoning else {})})
        parts.append({"text": ""})
        if reply.reasoning:
            parts[-1 - len(reply.calls)]["thoughtSignature"] = self.sign(bool(reply.calls))
        usage = {
            "promptTokenCount": reply.input_tokens,
            "candidatesTokenCount": reply.output_tokens,
        }
        candidates = [{"content": {"role": "model", "parts": [part]}} for part in parts]
        reasons = {None: "STOP", "length": "MAX_TOKENS", "content_filter": "SAFETY"}
        candidates[-1]["finishReason"] = reasons.get(reply.finish, reply.finish)
        chunks = [event({"candidates": [each], "usageMetadata": usage}) for each in candidates]
        return b"".join(chunks).replace(b"\n", b"\r\n")


PROVIDERS = {
    "chat": Provider,
    "anthropic": AnthropicProvider,
    "responses": ResponsesProvider,
    "gemini": GeminiProvider,
}
