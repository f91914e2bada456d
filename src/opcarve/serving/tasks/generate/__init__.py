"""The routes of `--task generate`.

chat.py, completions.py, responses.py   a route each: its request, and its answer whole or as events
options.py                              the parameters that the three share, as options of the runtime
conversation.py, tools.py               a conversation with its tools and its format, as the choices to generate
model.py                                the loaded build, which checks prompts and starts their choices
choices.py                              reading a choice's tokens as text, with its stop strings
scheduler.py                            the thread that steps the engine, and whose turn it is there
"""

from typing import ClassVar

from opcarve.serving.service import Endpoint
from opcarve.serving.tasks.generate.chat import ChatRequest, chat_completions
from opcarve.serving.tasks.generate.completions import CompletionRequest, completions
from opcarve.serving.tasks.generate.model import LanguageModel
from opcarve.serving.tasks.generate.responses import ResponseRequest, responses

_STREAM = ("text/event-stream",)


class GenerateService(LanguageModel):
    """A build that generates text."""

    endpoints: ClassVar = {
        "/v1/chat/completions": Endpoint(
            summary="Reply to a conversation.", body=ChatRequest, answer=chat_completions, other_media_types=_STREAM
        ),
        "/v1/completions": Endpoint(
            summary="Continue texts.", body=CompletionRequest, answer=completions, other_media_types=_STREAM
        ),
        "/v1/responses": Endpoint(
            summary="Reply to a conversation of items. Nothing is stored.",
            body=ResponseRequest,
            answer=responses,
            other_media_types=_STREAM,
        ),
    }

    def refusal(self, route: str) -> str | None:
        if route == "/v1/completions" or self.network.settings["chat"]:
            return None
        return "it has no chat template; send its text to /v1/completions"


SERVICE = GenerateService
