"""Write docs/api.md: the API reference, which is also the snapshot of all that is public.

Signatures are read from the source, not from live objects, so that the text is the same on every
Python and with every version of a dependency. They are written as stubs, which ruff lays out.
"""

import ast
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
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
    "retinue.demo",
]

# What our packages use of each other, and so has no underscore. It holds for subclasses too.
# "__init__" marks a class whose instances only Retinue makes.
INTERNAL = {
    "App": "__init__",
    "BaseAgent": "hooks identity parse_output",
    "BaseTool": "approval_warning delegates hooks is_control_flow needs_approval only_reads quiet "
    "transfers validate",
    "DecoratedTool": "__init__",
    "Diagram": "edges nodes",
    "Feed": "__init__",
    "FunctionTool": "signature",
    "HostedModel": "describe",
    "InvocationContext": "__init__ run_log",
    "LangChainTool": "",
    "Limits": "changes exceeded",
    "LlmAgent": "toolsets with_tools",
    "McpServer": "listing opened tool_names tools_in",
    "Permission": "check for_children needs_approval relaxes",
    "PooledAgent": "__init__",
    "Replies": "__init__",
    "Reply": "said",
    "Runner": "inbox settings",
    "RunResult": "__init__",
    "RunStream": "__init__",
    "Scheduler": "due passes_over runner_for start",
    "SessionService": "locks move read read_run require start",
    "State": "repeat __init__ flush refresh setdefault",
    "TranscriptLine": "",
    "Workspace": "NAMES",
}
# Private classes in public signatures, and what a user knows in their place.
KNOWN_AS = {
    "LocalJob": "Job",
    "Recording": "File",
    "RemoteJob": "Job",
    "Served": "Runner",
    "Toolset": "McpServer",
}
PROTOCOLS = {"__aenter__": "`async with`", "__aiter__": "`async for`", "__add__": "`+`"}
DECORATORS = {
    "abstractmethod",
    "asynccontextmanager",
    "classmethod",
    "overload",
    "property",
    "staticmethod",
}
WIDTH = 100  # As in pyproject.toml, since `ruff format` checks the page too.

INTRODUCTION = """\
# API reference

What this page lists is public, and keeps working in every later version. Everything else is
private, with or without an underscore. `make api` writes the page from the source.

Import a name from a module that lists it. A subclass has the members of its base. A `Value` is an
immutable msgspec struct: its fields are its parameters, and `value.replace(**changes)` gives a
changed copy. The text of each entry is its docstring, which `help()` shows too."""

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Definition(NamedTuple):
    module: str
    name: str
    node: ast.stmt


def file_of(module: str) -> Path:
    path = ROOT.joinpath("src", *module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@cache
def source(module: str) -> ast.Module:
    return ast.parse(file_of(module).read_bytes())


def target(node: ast.AST) -> str | None:
    """The one name that a statement defines."""
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return node.name if isinstance(node, ast.ClassDef | Function) else None


@cache
def find(module: str, name: str) -> Definition | None:
    """What `name` means in `module`, if Retinue defines it. `name` may be `events.Warned`."""
    first, _, rest = name.partition(".")
    for top in source(module).body:
        for node in top.body if isinstance(top, ast.If) else [top]:
            if target(node) == name:
                return Definition(module, name, node)
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "retinue":
                for alias in node.names:
                    if (alias.asname or alias.name) == first:
                        if rest and file_of(inner := f"{node.module}.{alias.name}").exists():
                            return find(inner, rest)
                        if node.module != module:
                            return find(node.module, name.replace(first, alias.name, 1))
    return None


def exports(module: str) -> list[str]:
    return ast.literal_eval(find(module, "__all__").node.value)


def bare(node: ast.expr) -> str:
    """The name of a base or decorator, without its arguments."""
    return re.match(r"[\w.]*", ast.unparse(node))[0]


def lineage(cls: Definition) -> list[Definition]:
    found = [find(cls.module, bare(base)) for base in cls.node.bases]
    classes = [base for base in found if base and base.name != "Value"]
    return [cls, *(ancestor for base in classes for ancestor in lineage(base))]


def members(cls: Definition) -> Iterator[tuple[str, ast.AST]]:
    for node in cls.node.body:
        if name := target(node):
            yield name, node
    for node in ast.walk(cls.node):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr, node


def docstring(node: ast.AST) -> str:
    return ast.get_docstring(node) or ""


def block(head: str, paragraphs: list[str], body: list[str]) -> str:
    """A class or function with a docstring."""
    text = "\n\n".join(filter(None, paragraphs))
    lines = [f'"""{text}\n"""' if "\n" in text else f'"""{text}"""'] if text else []
    return f"{head}:\n" + textwrap.indent("\n".join([*lines, *body]) or "...", "    ")


def formatted(code: str) -> str:
    ruff = [sys.executable, "-m", "ruff", "format", "--stdin-filename=api.pyi"]
    return subprocess.check_output(ruff, input=code, encoding="utf-8", cwd=ROOT)


def laid_out(stubs: list[str]) -> str:
    # With a trailing comma, a signature that is too long for one line gets one for each parameter.
    code = re.sub(r",?(\n *\) ->)", r",\1", formatted("\n\n".join(stubs)))
    return f"```pyi\n{formatted(code)}```"


def with_headings(stubs: dict[str, str]) -> str:
    """Each stub under its name. They are laid out together, since starting ruff takes time."""
    code = laid_out([f"# {name}\n{stub}" for name, stub in stubs.items()])
    return re.sub(r"\n+# (\w+)\n", r"\n```\n\n### \1\n\n```pyi\n", code).split("\n\n", 1)[1]


class Reference:
    def __init__(self) -> None:
        found = (find(module, name) for module in MODULES for name in exports(module))
        self.public = set(filter(None, found))
        self.mentioned: list[Definition] = []  # The aliases and option sets in signatures.

    def parts(self) -> Iterator[str]:
        homes: dict[Definition, str] = {}
        for module in MODULES:
            yield f"## {module}\n\n{docstring(source(module))}"
            found = [d for name in sorted(exports(module)) if (d := find(module, name))]
            if again := [f"`{d.name}`" for d in found if d in homes]:
                yield f"As above: {', '.join(again)}."
            if new := [d for d in found if homes.setdefault(d, module) == module]:
                yield with_headings({definition.name: self.stub(definition) for definition in new})
        yield "## Types in signatures\n\nThese are shorthand, and are not for import."
        stubs = {self.stub(definition) for definition in self.mentioned}  # The list grows.
        yield laid_out(sorted(stubs))

    def stub(self, definition: Definition) -> str:
        module, name, node = definition
        if isinstance(node, ast.ClassDef):
            return self.class_stub(definition)
        if isinstance(node, Function):
            return self.function(module, name, source(module).body)
        if isinstance(node, ast.AnnAssign) and bare(node.annotation) != "TypeAlias":
            return f"{name}: {self.type(module, node.annotation)}"
        if isinstance(node.value, ast.Call) and bare(node.value) not in ("TypeVar", "ParamSpec"):
            return f"{name}: {bare(node.value)}"
        if isinstance(node, ast.AnnAssign) and isinstance(node.value, ast.Constant):  # In quotes.
            return f"{name} = {self.type(module, ast.parse(node.value.value, mode='eval'))}"
        return f"{name} = {self.type(module, node.value)}"

    def class_stub(self, cls: Definition) -> str:
        """The class with the members of its private bases, as if they were its own."""
        family = lineage(cls)
        names = {bare(n) for c in family for n in c.node.bases + c.node.decorator_list}
        if cls not in self.public and cls.name not in INTERNAL and "TypedDict" not in names:
            raise LookupError(f"A public signature has {cls.name}. Export it, or hide that member.")
        own = list(takewhile(lambda c: c == cls or c not in self.public, family))
        hidden = {name for c in family for name in INTERNAL.get(c.name, "").split()}
        inherited = {name for c in family[len(own) :] for name, _ in members(c)}
        found: dict[str, tuple[Definition, ast.AST]] = {}
        for owner in own:
            for name, node in members(owner):
                found.setdefault(name, (owner, node))

        is_record = names & {"NamedTuple", "Struct", "TypedDict", "Value", "dataclass"}
        fields = self.fields(own, hidden) if is_record and "__init__" not in hidden else {}
        data, methods, attributes = list(fields.values()), [], []
        for name, (owner, node) in found.items():
            is_new = name[0] != "_" and name not in inherited
            if name in {*hidden, *fields} or not (
                is_new or name in ("__init__", "__call__", "kind")
            ):
                continue
            if isinstance(node, Function):
                methods.append(self.function(owner.module, name, owner.node.body))
            elif isinstance(node, ast.AnnAssign):
                data.append(f"{name}: {self.type(owner.module, node.annotation)}")
            else:
                attributes.append(f"`{name}`")
        uses = [use for name, use in PROTOCOLS.items() if name in found]
        paragraphs = [
            docstring(cls.node),
            attributes
            and textwrap.fill(f"Attributes: {', '.join(sorted(attributes))}.", WIDTH - 7),
            uses and f"Supports {', '.join(uses)}.",
        ]
        return block(self.class_head(own), paragraphs, data + methods)

    def class_head(self, own: list[Definition]) -> str:
        bases = [
            self.type(c.module, base)
            for c in own
            for base in c.node.bases
            if find(c.module, bare(base)) not in own
        ]
        bases += [ast.unparse(k) for c in own for k in c.node.keywords if k.arg == "total"]
        mark = "@dataclass\n" * ("dataclass" in map(bare, own[0].node.decorator_list))
        return f"{mark}class {own[0].name}({', '.join(dict.fromkeys(bases))})"

    def fields(self, own: list[Definition], hidden: set[str]) -> dict[str, str]:
        """The parameters of a struct, dataclass or set of options."""
        found = {}
        for module, _, cls in reversed(own):
            options = " ".join(map(ast.unparse, cls.keywords + cls.decorator_list))
            for node in cls.body:
                if isinstance(node, ast.AnnAssign) and bare(node.annotation) != "ClassVar":
                    if "kw_only=True" in options:
                        found["_"] = "_: KW_ONLY"
                    if (name := node.target.id)[0] != "_" and name not in hidden:
                        found[name] = self.parameter(module, name, node.annotation, node.value)
        return found

    def function(self, module: str, name: str, scope: list[ast.stmt]) -> str:
        """The function `name` in `scope`, or each of its overloads."""
        nodes = [node for node in scope if target(node) == name]
        overloads = [node for node in nodes if "overload" in map(bare, node.decorator_list)]
        shown = nodes if name == "__init__" else overloads or nodes[:1]  # For its defaults.
        heads = [self.function_head(module, node) for node in shown]
        text = next(filter(None, map(docstring, nodes)), "")
        return "\n".join([*(f"{head}: ..." for head in heads[:-1]), block(heads[-1], [text], [])])

    def function_head(self, module: str, node: Function) -> str:
        def show(arg: ast.arg, default: ast.expr | None = None, stars: str = "") -> str:
            return self.parameter(module, stars + arg.arg, arg.annotation, default)

        args, returns = node.args, node.returns or ast.Constant(None)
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
        keyword = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
        if bare(returns) == "Coroutine":  # Callers take such a function as async.
            keyword, returns = "async def", returns.slice.elts[2]
        marks = [bare(mark).removeprefix("cached_") for mark in node.decorator_list]
        head = "".join(f"@{mark}\n" for mark in marks if mark in DECORATORS) + keyword
        return f"{head} {node.name}({', '.join(parts)}) -> {self.type(module, returns)}"

    def parameter(
        self, module: str, name: str, annotation: ast.expr | None, default: ast.expr | None
    ) -> str:
        text = f"{name}: {self.type(module, annotation)}" if annotation else name
        if isinstance(default, ast.Name) and (constant := find(module, default.id)):
            default = getattr(constant.node, "value", default)
        if isinstance(default, ast.Attribute) and default.attr.isupper():  # A long text.
            default = ast.Constant(...)
        return f"{text} = {ast.unparse(default)}" if default else text

    def type(self, module: str, node: ast.AST) -> str:
        for inner in ast.walk(node):
            if isinstance(inner, ast.Name | ast.Attribute):
                name = ast.unparse(inner)
                found = name not in (*KNOWN_AS, "Value") and find(module, name)
                if found and found not in self.public and found not in self.mentioned:
                    self.mentioned.append(found)
        text = re.sub(r"\b[a-z_]+\.(?=[A-Z])", "", ast.unparse(node))
        text = re.sub(r"\w+", lambda word: KNOWN_AS.get(word[0], word[0]), text)
        return re.sub(r"\b(\w+) \| \1\b(?!\[)", r"\1", text).replace("builtins.", "")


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
            has_default = not (parameter.is_flag or parameter.default in (None, "", [], ()))
            notes = [
                parameter.required and "Required.",
                has_default and f"Default: {parameter.default}.",
            ]
            flags.append(" ".join(filter(None, [f"- `{word}`:", parameter.help, *notes])))
    usage = f"`{' '.join([name, *arguments])}`"
    yield from filter(None, [f"### {name}", usage, command.help, "\n".join(sorted(flags))])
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
        *Reference().parts(),
        "## Commands\n\n[The command line](cli.md) explains them. Each also takes `-h/--help`.",
        *commands(),
        "### Exit codes",
        "\n".join(["| exit code | means |", "| --- | --- |", *exit_codes()]),
        "## HTTP routes\n\n[The server](server.md) explains them. The Studio's others are private.",
        "\n".join(["| path | methods |", "| --- | --- |", *routes()]),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_bytes(page().encode())
