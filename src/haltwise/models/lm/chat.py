"""A checkpoint's chat templates, which transformers renders in Jinja's sandbox."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import tokenizers
from jinja2 import Environment, meta

from haltwise.utils.errors import InputError

Messages = Sequence[Mapping[str, Any]]

_GENERATION_TAG = re.compile(r"{%[-+]?\s*(end)?generation\s*[-+]?%}")  # transformers' addition to Jinja
_FOR_ANY_TEMPLATE = {"add_generation_prompt", "continue_final_message"}
# Arguments of apply_chat_template that would not reach the template, or would change what it returns.
_RESERVED = {"conversation", "messages", "chat_template", "tokenize", "return_assistant_tokens_mask"}


@dataclass(frozen=True)
class Chat:
    """The templates by name, of which "default" is the usual one, and the special tokens that they read."""

    templates: Mapping[str, str] = field(default_factory=dict, repr=False)
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # by name, such as pad_token

    def render(self, messages: Messages, options: Mapping[str, Any], warn: Callable[[str], object]) -> str:
        """Format a chat for the assistant's next turn or, with `continue_final_message`, for its last."""
        if not self.templates:
            raise InputError("this checkpoint has no chat template; give it a plain prompt")
        for name in sorted(options.keys() & _RESERVED):
            raise InputError(f"{name} is not an option of a chat template; leave it out")
        values = {"add_generation_prompt": True, **self.special_tokens, **options}
        if values.get("continue_final_message"):
            values["add_generation_prompt"] = False
        try:
            template = self._renderer.get_chat_template(tools=options.get("tools"))
            text = self._renderer.apply_chat_template(list(messages), tokenize=False, **values)
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the checkpoint's chat template failed: {error}") from None
        for name in sorted(options.keys() - _FOR_ANY_TEMPLATE):
            if name not in _variables(template):
                warn(f"this checkpoint's chat template has no option {name}, so that does nothing")
        return str(text)

    @cached_property
    def _renderer(self) -> Any:
        """A tokenizer with no vocabulary, since it only ever gives text."""
        from transformers import PreTrainedTokenizerFast  # slow to import

        empty = tokenizers.Tokenizer(tokenizers.models.BPE())
        return PreTrainedTokenizerFast(tokenizer_object=empty, chat_template=dict(self.templates))


@cache
def _variables(template: str) -> set[str]:
    """The variables that a template reads."""
    plain = _GENERATION_TAG.sub("", template)
    return meta.find_undeclared_variables(Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain))
