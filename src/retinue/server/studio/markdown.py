"""Markdown as a tree that the page builds as elements. HTML stays text, and no image is loaded.

A node is a string, or a list of a tag, its attributes and its children.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

MAX_MARKDOWN = 50_000  # Characters. A longer text is shown as it is.
MAX_DEPTH = 30
LINKED = re.compile(r"https?://|mailto:", re.IGNORECASE)
# Chinese and Japanese put no space after an address, so their punctuation ends one too.
ADDRESS = re.compile(r"://[^\s<>\"`\u3000-\u303f\uff00-\uff65]{1,2000}")
BOXES = {"[ ] ": "☐ ", "[x] ": "☑ ", "[X] ": "☑ "}
TAGS = {"h1": "h3", "h2": "h4", "h3": "h5", "h4": "h6", "h5": "h6"}  # Below the page's own.
DIRECTED = {"p", "h3", "h4", "h5", "h6", "ul", "ol", "blockquote", "table"}


def markdown(text: str) -> list[Any]:
    """The blocks of `text`. A reply that is JSON, as a typed one is, is shown as code."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            msgspec.json.decode(text)
            return [["pre", {}, ["code", {}, text.strip()]]]
    tokens = _PARSER.parse(text) if len(text) <= MAX_MARKDOWN else None
    # The parser drops what is nested too deep.
    if tokens is None or any(token.level > MAX_DEPTH for token in tokens):
        return [["p", {"dir": "auto"}, text]]
    root: list[Any] = ["", {}]
    _build(tokens, [root])
    return root[2:]


def _build(tokens: Iterable[Token], stack: list[list[Any]]) -> None:
    for token in tokens:
        parent = stack[-1]
        if token.nesting < 0:
            stack.pop()
        elif token.nesting > 0 and (token.hidden or len(stack) > MAX_DEPTH):
            stack.append(parent)
        elif token.nesting > 0:
            # A browser finds an element's direction only from text that has no `dir` of its own.
            stack.append(_element(token, directed=len(stack) == 1))
            parent.append(stack[-1])
        elif token.type == "inline":
            children, is_first = token.children or [], len(parent) == 2
            in_item = any(node[0] == "li" for node in stack[-2:])
            if children and is_first and in_item and (box := BOXES.get(children[0].content[:4])):
                children[0].content = box + children[0].content[4:]
            _build(children, stack)
        elif leaf := _leaf(token):
            parent.append(leaf)


def _element(token: Token, directed: bool) -> list[Any]:
    tag = TAGS.get(token.tag, token.tag)
    if tag == "a":
        return _link(str(token.attrs["href"]), token.attrs.get("title"))
    attributes: dict[str, Any] = {"dir": "auto"} if directed and tag in DIRECTED else {}
    if "start" in token.attrs:
        attributes["start"] = token.attrs["start"]
    if "style" in token.attrs:  # The content security policy allows no inline style.
        attributes["class"] = str(token.attrs["style"]).removeprefix("text-align:")
    return [tag, attributes]


def _link(address: str, title: object = None) -> list[Any]:
    if not LINKED.match(address):
        return ["span", {}]
    return ["a", {"href": address, "title": title, "target": "_blank", "rel": "noreferrer"}]


def _leaf(token: Token) -> Any:
    match token.type:
        case "fence" | "code_block":
            return ["pre", {}, ["code", {}, token.content.removesuffix("\n")]]
        case "code_inline":
            return ["code", {}, token.content]
        case "image":
            return [*_link(str(token.attrs["src"])), f"Image: {token.content}"]
        case "softbreak" | "hardbreak":
            return "\n"
        case "hr":
            return ["hr", {}]
    return token.content


def _bare_address(state: StateInline, silent: bool) -> bool:
    """A rule that links an address. The parser has read its scheme as text, up to the colon."""
    scheme = next((each for each in ("https", "http") if state.pending.endswith(each)), "")
    if silent or not scheme or state.linkLevel:
        return False
    if not (found := ADDRESS.match(state.src, state.pos, state.posMax)):
        return False
    rest = found[0].rstrip(".,;:!?'*_~]")
    while rest.endswith(")") and rest.count(")") > rest.count("("):
        rest = rest[:-1].rstrip(".,;:!?'*_~]")
    state.pending = state.pending.removesuffix(scheme)
    state.push("link_open", "a", 1).attrs = {"href": scheme + rest}
    state.push("text", "", 0).content = scheme + rest
    state.push("link_close", "a", -1)
    state.pos += len(rest)
    return True


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(LINKED.match(url))


_PARSER = _Parser("js-default")
_PARSER.inline.ruler.after("text", "bare_address", _bare_address)
