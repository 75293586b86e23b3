"""A checkpoint's chat template, rendered as transformers does. It is untrusted, so it runs in a sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cache, partial
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from haltwise.utils.errors import InputError

Messages = Sequence[Mapping[str, Any]]

# The options that every template gets.
DEFAULTS = {"add_generation_prompt": True, "continue_final_message": False, "tools": None, "documents": None}
_END = "END_OF_FINAL_MESSAGE"


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's tokens for training. In a prompt, it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _fail(message: str) -> NoReturn:
    raise TemplateError(message)


@cache
def _compiled(source: str) -> tuple[Template, set[str]]:
    """The template, and the variables that it reads."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    helpers = {"raise_exception": _fail, "strftime_now": lambda form: datetime.now().strftime(form)}
    return sandbox.from_string(source, helpers), meta.find_undeclared_variables(sandbox.parse(source))


def render(
    source: str,
    messages: Messages,
    special_tokens: Mapping[str, str],
    options: Mapping[str, Any],
    warn: Callable[[str], object],
) -> str:
    """Format a chat for the assistant's next turn or, with `continue_final_message`, for more of the last."""
    values = {**DEFAULTS, **special_tokens, **options}
    if continues := values["continue_final_message"]:
        if not messages or not isinstance(last := messages[-1].get("content"), str):
            raise InputError("continue_final_message needs a last message whose content is text")
        # The space after the mark shows whether the template trims a message.
        messages = [*messages[:-1], {**messages[-1], "content": f"{last}{_END} "}]
        values["add_generation_prompt"] = False
    try:
        template, variables = _compiled(source)
        text = template.render(values, messages=messages)
    except (TemplateError, ArithmeticError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"the checkpoint's chat template failed: {error}") from None
    for name in sorted(options.keys() - variables - {"add_generation_prompt", "continue_final_message"}):
        warn(f"this checkpoint's chat template has no option {name}, so that does nothing")
    if not continues:
        return text
    before, found, after = text.rpartition(_END)
    if not found:
        raise InputError(
            "the checkpoint's chat template leaves out the last message, so it cannot be continued"
        )
    return before if after.startswith(" ") else before.rstrip()
