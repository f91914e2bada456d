"""A tokenizer's chat templates as a build's settings, and the conversations that they are verified on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jinja2.exceptions import SecurityError
from tokenizers import Tokenizer

from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.errors import InputError
from opcarve.runtime.tasks.generate.conversation import ChatTokenizer, DroppedError
from opcarve.tasks.shared.checkpoint import CHAT_TEMPLATE, Checkpoint
from opcarve.tasks.shared.texts import TEXTS


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    variables: Mapping[str, Any] = field(default_factory=dict)

    def reference_tokens(self, tokenizer: Any) -> list[int] | None:
        """None if transformers refuses it."""
        opens_reply = not self.variables.get("continue_final_message")
        options = {"add_generation_prompt": opens_reply, "sanitize_control_tokens": True, "return_dict": False}
        try:
            with quiet_transformers():
                return list(tokenizer.apply_chat_template(self.messages, **options, **self.variables))
        except Exception:  # A template may raise anything.
            return None


def _message(role: str, content: str, **fields: str) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


_QUESTION = _message("user", TEXTS[5])
_TOOL = {
    "type": "function",
    "function": {
        "name": "next_ferry",
        "description": "Gives the time of the next ferry.",
        "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "Where from."}}},
    },
}
REPLIED_TO = ("a question", "a conversation")


def _conversations(tokenizer: Any) -> dict[str, Conversation]:
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    typed = " or ".join(
        token for token in added if token in str(tokenizer.chat_template) or token == tokenizer.eos_token
    )
    answer, next_question = _message("assistant", TEXTS[1]), _message("user", TEXTS[3])
    return {
        "a question": Conversation([_QUESTION]),
        "a conversation": Conversation([_QUESTION, answer, next_question]),
        "a system message": Conversation([_message("system", TEXTS[2]), _QUESTION]),
        "typed control tokens": Conversation([_message("user", f"Is {typed} text?")]),
        "reasoning": Conversation([_QUESTION, answer | {"reasoning": TEXTS[0]}]),
        "a tool": Conversation([_QUESTION], {"tools": [_TOOL]}),
        "a message to continue": Conversation([_QUESTION, answer], {"continue_final_message": True}),
    }


def _settings(tokenizer: Any, templates: Mapping[str, str]) -> dict[str, Any]:
    stated = getattr(tokenizer, "chat_control_tokens", None)
    return {
        "default": templates["default"],
        "tool_use": templates.get("tool_use", templates["default"]),
        "special_tokens": {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        "control_tokens": None if stated is None else list(stated),
    }


def _taken(chat: ChatTokenizer, tokenizer: Any) -> dict[str, Conversation]:
    """The conversations that the template takes. It may refuse some, where it does so in transformers too."""
    taken = {}
    failure: InputError | None = None
    for label, conversation in _conversations(tokenizer).items():
        try:
            chat.tokenize(conversation.messages, conversation.variables)  # First here, where a runaway is ended.
        except DroppedError as error:
            failure = failure or error
        except InputError as error:
            if isinstance(error.__cause__, SecurityError) or conversation.reference_tokens(tokenizer) is not None:
                raise
            failure = failure or error
        else:
            taken[label] = conversation
    if failure and not taken:
        raise failure
    return taken


def read_chat(checkpoint: Checkpoint, tokenizer_file: bytes) -> tuple[dict[str, Any] | None, dict[str, Conversation]]:
    """The settings of `Chat`, or None if the build takes no messages, and the conversations to verify on."""
    tokenizer = checkpoint.tokenizer
    if not (templates := tokenizer.chat_template):
        return None, {}
    templates = templates if isinstance(templates, dict) else {"default": templates}
    if "default" not in templates:
        checkpoint.audit.unhonoured(CHAT_TEMPLATE, f"the choice among the chat templates {', '.join(templates)}")
        return None, {}
    settings = _settings(tokenizer, templates)
    try:
        return settings, _taken(ChatTokenizer(settings, Tokenizer.from_buffer(tokenizer_file)), tokenizer)
    except InputError as error:
        checkpoint.audit.unhonoured(CHAT_TEMPLATE, f"a chat template that fails ({error.__cause__ or error})")
        return None, {}
