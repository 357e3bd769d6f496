"""A list on which a model plans its work."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from retinue.kernel import BadCall, BaseTool, InvocationContext, ToolSpec
from retinue.tools.agent import required

MARKS = {"pending": " ", "in_progress": ">", "completed": "x"}
MAX_TODOS = 100
DESCRIPTION = (
    "Write your whole to-do list, in place of the last one. Use it to plan work of several steps, "
    "and again as each step begins or is completed."
)


class TodoTool(BaseTool):
    """Keeps each agent's list in the state, as `state["todos"][agent_name]`."""

    idempotent = is_control_flow = True

    @cached_property
    def spec(self) -> ToolSpec:
        item = required(content={"type": "string"}, status={"type": "string", "enum": [*MARKS]})
        return ToolSpec(self.name, DESCRIPTION, required(todos={"type": "array", "items": item}))

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        todos = arguments.get("todos")
        if not isinstance(todos, list) or len(todos) > MAX_TODOS:
            raise BadCall(f"Give `todos` as a list of at most {MAX_TODOS} items.")
        return {"todos": [_checked(item) for item in todos]}

    async def run(self, ctx: InvocationContext, arguments: dict[str, Any]) -> str:
        todos = arguments["todos"]
        ctx.state.setdefault("todos", {})[ctx.agent.name] = todos
        lines = [f"[{MARKS[item['status']]}] {item['content']}" for item in todos]
        return "\n".join(lines) or "The list is empty."


def _checked(item: object) -> dict[str, str]:
    """Models know such a tool from elsewhere, so a `title` will do and other fields are dropped."""
    fields = item if isinstance(item, dict) else {}
    content, status = fields.get("content", fields.get("title")), fields.get("status", "pending")
    if not (isinstance(content, str) and content.strip() and status in [*MARKS]):
        raise BadCall(f"Give each item a `content` as text, and a `status`: {', '.join(MARKS)}.")
    return {"content": content, "status": status}


todo_write: BaseTool = TodoTool("todo_write")
