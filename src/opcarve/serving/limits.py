"""The limits past which a request is refused at once. docs/serving.md states them."""

MAX_BODY_BYTES = 32 << 20
MAX_UPLOAD_BYTES = 512 << 20
BODIES_IN_FLIGHT = 4
"""The bodies of all unanswered requests together may be this many times the limit of one, and so may their uploads."""
MAX_HEADER_BYTES = 64 << 10
DEFAULT_MAX_REQUESTS = 1024

MAX_INPUTS = 8192
"""The most texts, documents or pictures of one request, and the most messages."""
MAX_PAIR_CHARACTERS = 32_000_000
"""The most characters of all the pairs that one request ranks, in each of which its query counts again."""
MAX_PICTURE_PIXELS = 64_000_000

MAX_CHOICES = 256
"""The most replies that one request asks for."""
MAX_CHARACTERS_PER_TOKEN = 32
"""A prompt with more characters than this for each token of the context window is refused without being tokenized."""
MAX_TOOLS = 512
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1000
MAX_BIASES = 1024
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 4_000_000
"""The most log-probabilities that one request's choices could come to."""

SILENCE_SECONDS = 60.0
"""A connection is closed if its client makes no headway for this long, in sending a request or in reading an answer."""
MIN_HEADWAY_BYTES = 16 << 10
"""Sending less than this in that time is no headway."""
