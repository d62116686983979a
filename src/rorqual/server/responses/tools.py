"""Shows every kind of tool to the model as a function, and remembers what kind of item a call to each must become."""

from dataclasses import dataclass

from rorqual.server.body import Fields
from rorqual.server.custom_tools import free_form
from rorqual.server.errors import BadRequest
from rorqual.server.transcript import Tool, Transcript, function_tool, one_of

SEARCH = "tool_search"
"""The type of the tool that finds deferred tools, and its name for the model."""

_WEB_SEARCH = "web_search"


@dataclass(frozen=True)
class Callee:
    kind: str
    """function, custom or `SEARCH`."""
    name: str
    namespace: str | None = None


def full_name(name: str, namespace: str | None) -> str:
    """As DeepSeek's own service spells a namespace for the model."""
    return f"{namespace}::{name}" if namespace else name


def is_web_search(tool: object) -> bool:
    """Codex offers it in every request unless told not to, so it is withheld from the model instead of refused."""
    return isinstance(tool, dict) and str(tool.get("type")).startswith(_WEB_SEARCH)


class Toolbox:
    def __init__(self, transcript: Transcript) -> None:
        self.callees: dict[str, Callee] = {}
        """By the name that the model sees."""
        self._transcript = transcript

    def offer(self, tools: list[Fields]) -> None:
        """Tools are deferred only if the client can search for them, since this server does not."""
        functions = self.read(tools)
        for function, deferred in functions:
            self._transcript.offer(function, deferred=deferred and self.callees.get(SEARCH) == Callee(SEARCH, SEARCH))

    def read(self, tools: list[Fields]) -> list[tuple[Tool, bool]]:
        """Each function, and whether it asks to be deferred."""
        functions = []
        for tool in tools:
            kind = tool.need("type", str)
            if kind == "namespace":
                namespace, about = tool.need("name", str), tool.get("description", str) or ""
                for member in tool.objects("tools"):
                    functions.append(
                        self._function(one_of(member, "type", "function", "custom"), member, namespace, about)
                    )
                tool.refuse_rest()
            elif kind in ("function", "custom") or (kind == SEARCH and tool.get("execution", str) == "client"):
                functions.append(self._function(kind, tool, None, ""))
            elif kind != SEARCH and not kind.startswith(_WEB_SEARCH):
                raise BadRequest(
                    f"{tool.where} has the type {kind!r:.80}, which only OpenAI's service provides. This server runs "
                    "no tools: give a function or a custom tool, and run it yourself.",
                    tool.where,
                )
        return functions

    def _function(self, kind: str, tool: Fields, namespace: str | None, about: str) -> tuple[Tool, bool]:
        callee = Callee(kind, SEARCH if kind == SEARCH else tool.need("name", str), namespace)
        self.callees[name := full_name(callee.name, namespace)] = callee
        self._transcript.repeat(len(about) + len(namespace or ""), tool.where)
        description = "\n".join(filter(None, (about, tool.get("description", str))))
        if kind == "custom":
            arguments = free_form(tool.inner("format"))
        else:
            arguments = {"parameters": tool.get("parameters", dict) or {}, "strict": bool(tool.get("strict", bool))}
        deferred = bool(tool.get("defer_loading", bool))
        tool.refuse_rest("output_schema", only={"allowed_callers": ["direct"]})
        return function_tool(name, description, tool.where, **arguments), deferred
