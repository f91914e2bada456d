"""A tokenizer's chat templates as a build's settings, and the conversations that they are verified on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jinja2.exceptions import SecurityError
from tokenizers import Tokenizer

from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.errors import InputError
from opcarve.runtime.tasks.generate.conversation import ChatTokenizer, DroppedError
from opcarve.tasks.generate.reply_format import reply_settings
from opcarve.tasks.shared.checkpoint import CHAT_TEMPLATE, Checkpoint
from opcarve.tasks.shared.texts import MULTILINGUAL, ODD_SPACING, QUESTION, SENTENCE, WORD


@dataclass(frozen=True)
class Conversation:
    """A list of messages, with the further variables that the chat template gets."""

    messages: list[dict[str, Any]]
    variables: Mapping[str, Any] = field(default_factory=dict)

    def reference_tokens(self, tokenizer: Any) -> list[int] | None:
        """Return the tokens of transformers' `apply_chat_template`, or None if it refuses the conversation."""
        opens_reply = not self.variables.get("continue_final_message")
        options = {"add_generation_prompt": opens_reply, "sanitize_control_tokens": True, "return_dict": False}
        try:
            with quiet_transformers():
                return list(tokenizer.apply_chat_template(self.messages, **options, **self.variables))
        except Exception:  # A template may raise anything.
            return None


def _message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


_TOOL = {
    "type": "function",
    "function": {
        "name": "next_ferry",
        "description": "Gives the time of the next ferry.",
        "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "Where from."}}},
    },
}
REPLIED_TO = ("a question", "a conversation")
"""The labels of the conversations whose replies are compared. Of the others only the tokens are."""


def _conversations(tokenizer: Any) -> dict[str, Conversation]:
    """Return one conversation for each thing that chat templates commonly do."""
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    typed = " or ".join(
        token for token in added if token in str(tokenizer.chat_template) or token == tokenizer.eos_token
    )
    question = _message("user", QUESTION)
    answer = _message("assistant", WORD)
    next_question = _message("user", MULTILINGUAL)
    return {
        "a question": Conversation([question]),
        "a conversation": Conversation([question, answer, next_question]),
        "a system message": Conversation([_message("system", ODD_SPACING), question]),
        "typed control tokens": Conversation([_message("user", f"Is {typed} text?")]),
        "reasoning": Conversation([question, answer | {"reasoning": SENTENCE}]),
        "a tool": Conversation([question], {"tools": [_TOOL]}),
        "a message to continue": Conversation([question, answer], {"continue_final_message": True}),
    }


def _settings(tokenizer: Any, templates: Mapping[str, str]) -> dict[str, Any]:
    stated = getattr(tokenizer, "chat_control_tokens", None)
    return {
        "default": templates["default"],
        "tool_use": templates.get("tool_use", templates["default"]),
        "special_tokens": {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        "control_tokens": None if stated is None else list(stated),
    }


def _accepted_conversations(chat: ChatTokenizer, tokenizer: Any) -> dict[str, Conversation]:
    """Return the conversations that the template takes. It may refuse one only if it does so in transformers too."""
    accepted = {}
    failure: InputError | None = None
    for label, conversation in _conversations(tokenizer).items():
        try:
            # Our sandbox goes first, because it ends a template that runs away and transformers' does not.
            chat.tokenize(conversation.messages, conversation.variables)
        except DroppedError as error:
            failure = failure or error
        except InputError as error:
            if isinstance(error.__cause__, SecurityError) or conversation.reference_tokens(tokenizer) is not None:
                raise
            failure = failure or error
        else:
            accepted[label] = conversation
    if failure and not accepted:
        raise failure
    return accepted


def read_chat(checkpoint: Checkpoint, tokenizer_file: bytes) -> tuple[dict[str, Any] | None, dict[str, Conversation]]:
    """Return the settings of `ChatTokenizer` and the conversations to verify on, or None if there is to be no chat."""
    tokenizer = checkpoint.tokenizer
    templates = tokenizer.chat_template
    if not templates:
        return None, {}
    templates = templates if isinstance(templates, dict) else {"default": templates}
    if "default" not in templates:
        checkpoint.audit.note_unhonoured(CHAT_TEMPLATE, f"the choice among the chat templates {', '.join(templates)}")
        return None, {}
    settings = _settings(tokenizer, templates)
    backend = Tokenizer.from_buffer(tokenizer_file)
    try:
        conversations = _accepted_conversations(ChatTokenizer(settings, backend), tokenizer)
    except InputError as error:
        checkpoint.audit.note_unhonoured(CHAT_TEMPLATE, f"a chat template that fails ({error.__cause__ or error})")
        return None, {}
    return settings | reply_settings(settings, backend, tokenizer), conversations
