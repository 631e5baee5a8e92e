"""Rendering a conversation with a chat template, and finding the assistant's turns in the text."""

import json
import re
from contextlib import suppress
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from feedline.data.corpus.steps.tokenizer_files import TokenizerFiles

Message = dict[str, Any]
Span = tuple[int, int]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_OTHER_ROLES = {"system", "developer", "user", "tool"}
_MARK = "\U000f0001"
"""A character for private use, which stands in for a message's content."""
_FIXED_DATE = "{{% macro strftime_now(format) %}}{{{{ format{} }}}}{{% endmacro %}}\n".format(
    "".join(f"|replace('%{c}', '{datetime(2025, 1, 1):%{c}}')" for c in "aAbBdFHImMpSTyY")
)
"""A template's function for today's date, which must not differ between ranks and resumes."""


class ChatTemplate:
    """A tokenizer's chat template. Its methods raise ValueError for a chat that it cannot take."""

    def __init__(self, files: TokenizerFiles) -> None:
        self._templates = files.chat_templates
        self._variables: dict[str, Any] = files.special_tokens
        added = files.encoder.tokenizer.get_added_tokens_decoder().values()
        self._added = tuple(sorted({t.content for t in added if t.content.strip()}, key=len))

    def render(self, stored: list[Any], tools: Any = None) -> tuple[str, list[Span]]:
        """Return the text of a conversation, and the characters of each turn of the assistant."""
        messages = [_message(each) for each in stored]
        tools = _without_nulls(json.loads(tools) if tools and isinstance(tools, str) else tools)
        roles = {message["role"] for message in messages}
        if "assistant" not in roles and (unknown := roles - _OTHER_ROLES):
            raise ValueError(f"it has the role {min(unknown)!r}, and no role 'assistant'")
        if re.search(r"\{%-?\s*generation\s*-?%\}", self._template(tools)):
            texts, spans = self._run(messages, tools, return_assistant_tokens_mask=True)
            return texts[0], [(a, self._end_of_turn(texts[0], b) or b) for a, b in spans[0]]
        text = self._text(messages, tools)
        turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        return text, [self._turn(text, messages, turn, tools) for turn in turns]

    def _turn(self, text: str, messages: list[Message], turn: int, tools: Any) -> Span:
        """A turn is what the model would write after its prompt, up to its end-of-turn token."""
        prompt = None
        with suppress(TemplateError):
            prompt = (
                self._text(messages[:turn], tools, add_generation_prompt=True) if turn else None
            )
            is_last = turn == len(messages) - 1
            so_far = text if is_last else self._text(messages[: turn + 1], tools)
            if (
                prompt
                and so_far.startswith(prompt)
                and text.startswith(so_far)
                and so_far != prompt
            ):
                stripped = so_far.rstrip()
                return len(prompt), len(stripped if stripped.endswith(self._added) else so_far)
        # Some templates write a turn in another way once it is no longer the last.
        message = messages[turn]
        if isinstance(message.get("content"), str) and not message.get("tool_calls"):
            marked = [*messages[:turn], {**message, "content": _MARK}, *messages[turn + 1 :]]
            before, mark, after = self._text(marked, tools).partition(_MARK)
            start, stop = len(before), len(text) - len(after)
            is_exact = mark and start <= stop and text.startswith(before) and text.endswith(after)
            if is_exact and (end := self._end_of_turn(text, stop)):
                return len(prompt) if prompt and before.startswith(prompt) else start, end
        raise ValueError(
            f"the assistant's message {turn} cannot be found exactly in the text. Put "
            "{% generation %} and {% endgeneration %} around the assistant's turns in the template"
        )

    def _end_of_turn(self, text: str, stop: int) -> int | None:
        """Return where the special token ends that is just before `stop`, or else just after it."""
        if (before := text[:stop].rstrip()).endswith(self._added):
            return len(before)
        rest = text[stop:].lstrip()
        token = next((token for token in reversed(self._added) if rest.startswith(token)), None)
        return None if token is None else len(text) - len(rest) + len(token)

    def _template(self, tools: Any) -> str:
        template = (tools and self._templates.get("tool_use")) or self._templates.get("default")
        if not template:
            raise ValueError(
                "the tokenizer has no chat template. Use the tokenizer of an instruction-tuned "
                "model, or set its chat_template"
            )
        return _FIXED_DATE + template if "strftime_now" in template else template

    def _text(self, messages: list[Message], tools: Any, **options: Any) -> str:
        return str(self._run(messages, tools, **options)[0][0])

    def _run(self, messages: list[Message], tools: Any, **options: Any) -> Any:
        # Templates are code from the hub, written for the sandbox and the helpers of transformers.
        from transformers.utils.chat_template_utils import render_jinja_template

        options |= {"tools": tools or None, "chat_template": self._template(tools)}
        return render_jinja_template([messages], **options, **self._variables)


def _message(stored: Any) -> Message:
    message = _without_nulls(stored)
    if isinstance(message, dict) and "role" not in message and "from" in message:
        role = _SHAREGPT_ROLES.get(message["from"], message["from"])
        message = {"role": role, "content": message.get("value")}
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)) or (
        message.get("content") is None and not message.get("tool_calls")
    ):
        raise ValueError(f"a message needs a role and a content, but one is {stored!r:.80}")
    return message


def _without_nulls(value: Any) -> Any:
    """Arrow gives each dict of a column the keys of all, and templates ask which keys exist."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
