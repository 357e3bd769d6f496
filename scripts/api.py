"""Write docs/api.md: the API reference, which is also the snapshot of all that is public.

Signatures are read from the source, not from live objects, so that the text is the same on every
Python and with every version of a dependency.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
MODULES = [
    "retinue",
    "retinue.agents",
    "retinue.tools",
    "retinue.events",
    "retinue.models",
    "retinue.sessions",
    "retinue.sessions.sqlite",
    "retinue.sessions.postgres",
    "retinue.pool",
    "retinue.analysis",
    "retinue.testing",
    "retinue.testing.conformance",
    "retinue.server",
    "retinue.temporal",
]

# What our packages use of each other, and so has no underscore. It holds for subclasses too.
# "__init__" marks a class whose instances only Retinue makes.
INTERNAL = {
    "App": "__init__",
    "BaseAgent": "hooks identity parse_output",
    "BaseTool": "approval_warning delegates hooks is_control_flow needs_approval only_reads quiet "
    "transfers validate",
    "Diagram": "edges nodes",
    "Feed": "__init__",
    "FunctionTool": "signature",
    "InvocationContext": "__init__",
    "Limits": "changes exceeded",
    "LlmAgent": "toolsets with_tools",
    "McpServer": "tool_names",
    "Permission": "check for_children needs_approval relaxes",
    "PooledAgent": "__init__",
    "Replies": "__init__",
    "Reply": "said",
    "Runner": "setup",
    "RunResult": "__init__",
    "RunStream": "__init__",
    "SessionService": "holds read_run require start",
    "State": "__init__ flush refresh setdefault",
    "Value": "replace",  # The introduction gives it once.
    "Workspace": "NAMES",
}
# Private classes in public signatures, and what a user knows in their place.
KNOWN_AS = {"LocalJob": "Job", "Recording": "File", "RemoteJob": "Job", "Toolset": "McpServer"}
PROTOCOLS = {"__aenter__": "`async with`", "__aiter__": "`async for`", "__add__": "`+`"}

INTRODUCTION = """\
# API reference

What this page lists is public, and keeps working in every later version. Everything else is
private, with or without an underscore. `make api` writes the page from the source.

Import a name from a module that lists it. A subclass has the members of its base. A *value* is an
immutable msgspec struct, and `value.replace(**changes)` gives a changed copy. Each entry has the
start of its docstring, and `help()` shows the rest."""

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Definition(NamedTuple):
    module: str
    name: str
    node: ast.stmt


@cache
def source(module: str) -> ast.Module:
    path = ROOT.joinpath("src", *module.split("."))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(file.read_bytes())


def target(node: ast.AST) -> str | None:
    """The one name that a statement defines."""
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return node.name if isinstance(node, ast.ClassDef | Function) else None


@cache
def find(module: str, name: str) -> Definition | None:
    """What `name` means in `module`, if Retinue defines it."""
    for top in source(module).body:
        for node in top.body if isinstance(top, ast.If) else [top]:
            if target(node) == name:
                return Definition(module, name, node)
            if isinstance(node, ast.ImportFrom) and node.module.startswith("retinue."):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        return find(node.module, alias.name)
    return None


def exports(module: str) -> list[str]:
    return ast.literal_eval(find(module, "__all__").node.value)


def summary(node: ast.AST) -> str:
    text = " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())
    return f" {text}" if text else ""


def awaited(node: Function) -> ast.expr | None:
    """The result of a plain function that returns a coroutine, which its callers take as async."""
    match node.returns:
        case ast.Subscript(value=ast.Name(id="Coroutine"), slice=ast.Tuple(elts=[_, _, result])):
            return result
    return None


def lineage(cls: Definition) -> list[Definition]:
    found = [find(cls.module, base.id) for base in cls.node.bases if isinstance(base, ast.Name)]
    return [cls, *(ancestor for base in found if base for ancestor in lineage(base))]


def members(cls: Definition) -> Iterator[tuple[str, ast.AST]]:
    for node in cls.node.body:
        if name := target(node):
            yield name, node
    for node in ast.walk(cls.node):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr, node


class Reference:
    def __init__(self) -> None:
        found = (find(module, name) for module in MODULES for name in exports(module))
        self.public = set(filter(None, found))
        self.mentioned: list[Definition] = []  # The aliases and option sets in signatures.

    def lines(self) -> Iterator[str]:
        homes: dict[Definition, str] = {}
        for module in MODULES:
            yield f"## {module}\n\n{summary(source(module)).strip()}"
            found = [d for name in sorted(exports(module)) if (d := find(module, name))]
            if again := [f"`{d.name}`" for d in found if d in homes]:
                yield f"As above: {', '.join(again)}."
            for definition in found:
                if homes.setdefault(definition, module) == module:
                    yield self.entry(definition)
        yield "## Types in signatures\n\nThese are shorthand, and are not for import."
        entries = [self.entry(definition) for definition in self.mentioned]  # The list grows.
        yield from sorted(entries)

    def entry(self, definition: Definition) -> str:
        module, name, node = definition
        if isinstance(node, ast.ClassDef):
            return self.class_entry(definition)
        if isinstance(node, Function):
            return f"**`{name}`**`{self.signature(module, node)}`{self.kind(node)}{summary(node)}"
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.annotation) == "TypeAlias":
            meaning = ast.parse(node.value.value, mode="eval").body
            return f"**`{name}`**` = {self.type(module, meaning)}`"
        if isinstance(node, ast.AnnAssign):
            return f"**`{name}`**`: {self.type(module, node.annotation)}`"
        if isinstance(node.value, ast.Call):
            return f"**`{name}`**`: {ast.unparse(node.value.func)}`"
        return f"**`{name}`**` = {self.type(module, node.value)}`"

    def class_entry(self, cls: Definition) -> str:
        family = lineage(cls)
        base = next((c for c in family[1:] if c in self.public), None)
        own = family[: family.index(base)] if base else family
        hidden = {name for c in family for name in INTERNAL.get(c.name, "").split()}
        inherited = {name for c in family[len(own) :] for name, _ in members(c)}
        found: dict[str, tuple[str, ast.AST]] = {}
        for owner in own:
            for name, node in members(owner):
                found.setdefault(name, (owner.module, node))

        fields = self.fields(own)
        head = f"({', '.join(fields.values())})" if fields else ""
        if "__init__" in found:
            head = self.signature(*found["__init__"]) if "__init__" not in hidden else ""
        elif "__init__" in hidden:
            head, fields = "", {}
        notes = [*([f"extends `{base.name}`"] if base else []), *self.foreign_bases(own)]
        if cls not in self.public and "keyword options" not in self.foreign_bases(family):
            raise LookupError(f"A public signature has {cls.name}. Export it, or hide that member.")
        if "kind" in found and "kind" in inherited:
            notes.append(f"kind `{found['kind'][1].value.value}`")
        notes += [f"supports {use}" for name, use in PROTOCOLS.items() if name in found]
        lines = [f"**`{cls.name}`**" + (f"`{head}`" if head else "")]
        lines[0] += (f" *({'; '.join(notes)})*" if notes else "") + summary(cls.node)

        shown = [n for n in found if n[0] != "_" and n not in {*hidden, *inherited, *fields}]
        data = [n for n in shown if not isinstance(found[n][1], Function)]
        if data:
            lines.append(
                "- " + ", ".join(f"`{self.attribute(n, *found[n])}`" for n in sorted(data))
            )
        lines += [self.method(*found[name]) for name in shown if name not in data]
        return "\n".join(lines)

    def foreign_bases(self, own: list[Definition]) -> list[str]:
        names = {ast.unparse(base).partition("[")[0] for c in own for base in c.node.bases}
        words = {"Value": "value", "Protocol": "protocol", "TypedDict": "keyword options"}
        standard = {
            "Exception",
            "LookupError",
            "MutableMapping",
            "NamedTuple",
            "ValueError",
            "dict",
        }
        words |= {name: f"extends `{name}`" for name in sorted(standard)}
        return [word for name, word in words.items() if name in names]

    def fields(self, own: list[Definition]) -> dict[str, str]:
        """The parameters of a struct, dataclass or set of options."""
        bases = " ".join(ast.unparse(n) for c in own for n in c.node.bases + c.node.decorator_list)
        if not re.search("Struct|TypedDict|NamedTuple|dataclass|BaseEvent|Value", bases):
            return {}
        found = {}
        for module, name, cls in reversed(own):
            options = " ".join(map(ast.unparse, cls.keywords + cls.decorator_list))
            for node in cls.body:
                if isinstance(node, ast.AnnAssign) and "ClassVar" not in ast.unparse(node):
                    if "kw_only=True" in options:
                        found["*"] = "*"
                    field = node.target.id
                    if field[0] != "_" and field not in INTERNAL.get(name, "").split():
                        found[field] = self.parameter(module, field, node.annotation, node.value)
        return found

    def attribute(self, name: str, module: str, node: ast.AST) -> str:
        return self.parameter(module, name, getattr(node, "annotation", None), None)

    def method(self, module: str, node: Function) -> str:
        if re.search("property", " ".join(map(ast.unparse, node.decorator_list))):
            text = f"{node.name}: {self.type(module, node.returns)}"
        else:
            text = node.name + self.signature(module, node)
        return f"- `{text}`{self.kind(node)}{summary(node)}"

    def kind(self, node: Function) -> str:
        marks = [ast.unparse(decorator) for decorator in node.decorator_list]
        words = {"abstractmethod": "abstract", "classmethod": "on the class"}
        words |= {"staticmethod": "on the class", "asynccontextmanager": "`async with`"}
        notes = [words[mark] for mark in marks if mark in words]
        is_async = isinstance(node, ast.AsyncFunctionDef) or awaited(node)
        if is_async and "asynccontextmanager" not in marks:
            yields = any(isinstance(inner, ast.Yield) for inner in ast.walk(node))
            notes.append("`async for`" if yields else "async")
        return f" *({'; '.join(notes)})*" if notes else ""

    def signature(self, module: str, node: Function) -> str:
        def show(arg: ast.arg, default: ast.expr | None = None, stars: str = "") -> str:
            return self.parameter(module, stars + arg.arg, arg.annotation, default)

        args = node.args
        ordered = args.posonlyargs + args.args
        parts = list(
            map(show, ordered, [None] * (len(ordered) - len(args.defaults)) + args.defaults)
        )
        if args.posonlyargs:
            parts.insert(len(args.posonlyargs), "/")
        if args.vararg or args.kwonlyargs:
            parts.append(show(args.vararg, stars="*") if args.vararg else "*")
        parts += map(show, args.kwonlyargs, args.kw_defaults)
        if args.kwarg:
            parts.append(show(args.kwarg, stars="**"))
        returns = awaited(node) or node.returns
        result = "" if node.name == "__init__" else f" -> {self.type(module, returns)}"
        return f"({', '.join(part for part in parts if part not in ('self', 'cls'))}){result}"

    def parameter(
        self, module: str, name: str, annotation: ast.expr | None, default: ast.expr | None
    ) -> str:
        text = f"{name}: {self.type(module, annotation)}" if annotation else name
        if isinstance(default, ast.Name) and (constant := find(module, default.id)):
            default = getattr(constant.node, "value", default)
        if isinstance(default, ast.Attribute) and default.attr.isupper():  # A long text.
            default = ast.Constant(...)
        return f"{text} = {ast.unparse(default)}" if default else text

    def type(self, module: str, node: ast.expr) -> str:
        for inner in ast.walk(node):
            found = None
            match inner:
                case ast.Name(id=name) if name not in KNOWN_AS:
                    found = find(module, name)
                case ast.Attribute(value=ast.Name(id=sibling)):
                    sibling = f"{module.rpartition('.')[0]}.{sibling}"
                    if ROOT.joinpath("src", *sibling.split(".")).with_suffix(".py").exists():
                        found = find(sibling, inner.attr)
            if found and found not in self.public and found not in self.mentioned:
                self.mentioned.append(found)
        text = re.sub(r"\b[a-z_]+\.(?=[A-Z])", "", ast.unparse(node))
        text = re.sub(r"\w+", lambda word: KNOWN_AS.get(word[0], word[0]), text)
        return re.sub(r"\b(\w+) \| \1\b", r"\1", text).replace("builtins.", "")


def commands(command=None, name: str = "retinue") -> Iterator[str]:
    if command is None:
        from typer.main import get_command

        from retinue.cli.app import app

        command = get_command(app)
    arguments, flags = [], []
    for parameter in command.params:
        many = "..." if parameter.multiple or parameter.nargs == -1 else ""
        if parameter.param_type_name == "argument":
            word = parameter.name.upper() + many
            arguments.append(word if parameter.required else f"[{word}]")
        elif not parameter.hidden:
            word = "/".join(parameter.opts + parameter.secondary_opts)
            word += "" if parameter.is_flag else f" VALUE{many}"
            flags.append(f"`{word}`" + (" (required)" if parameter.required else ""))
    yield f"| `{' '.join([name, *arguments])}` | {', '.join(sorted(flags))} |"
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        yield from commands(inner, f"{name} {word}")


def exit_codes() -> Iterator[str]:
    from retinue.cli import errors

    codes = [(code, name) for name, code in vars(errors).items() if type(code) is int]
    for code, name in sorted([(0, "DONE"), *codes]):
        yield f"| {code} | {name.lower().replace('_', ' ')} |"


def routes() -> Iterator[str]:
    from retinue import LlmAgent
    from retinue.server import create_app

    app = create_app(LlmAgent("any"))
    for route in sorted(app._routes, key=lambda route: route.path):
        if "/studio/" not in route.path:
            methods = ", ".join(sorted(route.methods - {"HEAD"}))
            yield f"| `{route.path.replace(':path', '')}` | {methods} |"


def page() -> str:
    parts = [
        INTRODUCTION,
        *Reference().lines(),
        "## Commands\n\n[The command line](cli.md) explains them. Each also takes `-h/--help`.",
        "\n".join(["| command | flags |", "| --- | --- |", *commands()]),
        "\n".join(["| exit code | means |", "| --- | --- |", *exit_codes()]),
        "## HTTP routes\n\n[The server](server.md) explains them. The Studio's others are private.",
        "\n".join(["| path | methods |", "| --- | --- |", *routes()]),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_bytes(page().encode())
