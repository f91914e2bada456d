"""The registry of tasks, which the command line, `load`, `--task auto`, packaging, `bench` and `serve` read.

A task called NAME is the folder `opcarve/tasks/NAME/`, which builds it, the module or folder
`opcarve/runtime/tasks/NAME`, which runs it, and one entry in `TASKS`. If that has routes,
`opcarve/serving/tasks/NAME` answers them. No other file knows it by name.

The registry is plain data, so that `--help` can read it without importing NumPy or torch.
"""

from dataclasses import dataclass

AUTO = "auto"
"""The value of `--task` that lets the model's files choose."""


@dataclass(frozen=True)
class Flag:
    """An option of `opcarve run` that goes to a task. Tasks that take the same option share one `Flag`."""

    keyword: str
    """The name of the argument in `TaskNetwork.run_from_flags`."""
    help: str
    metavar: str | None = None
    value_type: type = str
    is_input: bool = False
    """Whether it gives a raw input. Such a flag may be repeated, and its value is a list."""
    is_repeatable: bool = False
    """Whether it may be repeated likewise, although it is no input."""

    @property
    def option(self) -> str:
        """The flag as it is typed, such as `--max-new-tokens`."""
        return "--" + self.keyword.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Task:
    """What must be known of a task before any of its code is imported."""

    name: str
    class_name: str
    """The name of its subclass of `TaskNetwork`, and of its JavaScript class."""
    methods: tuple[str, ...]
    """The calls that do the task, the main one first. On any other build they explain which task is needed."""
    flags: tuple[Flag, ...]
    routes: tuple[str, ...] = ()
    """The paths at which `opcarve serve` answers for its builds. `opcarve/serving/tasks/NAME` has their endpoints."""
    converses: bool = False
    """Whether `opcarve run` without inputs holds a conversation, when standard input is a terminal."""


TEXT = Flag("text", "A text to give the model. Repeatable.", "TEXT", is_input=True)
PAIR = Flag("pair", "A second text, classified with --text. Repeatable.", "TEXT", is_input=True)
IMAGE = Flag("image", "A picture to give the model. Repeatable.", "FILE", is_input=True)
AUDIO = Flag("audio", "A recording to give the model. Repeatable.", "FILE", is_input=True)

TASKS = (
    Task(
        name="embed",
        routes=("/v1/embeddings",),
        class_name="Embedder",
        methods=("embed",),
        flags=(
            TEXT,
            Flag("prompt_name", "Embed with the model's prompt of this name.", "NAME"),
            Flag("prompt", "Put this before each text that is embedded.", "TEXT"),
            Flag("normalize", "Scale each embedding to length 1.", value_type=bool),
        ),
    ),
    Task(
        name="classify",
        routes=("/v1/classify", "/v1/rerank", "/v2/rerank", "/rerank"),
        class_name="Classifier",
        methods=("classify", "rank", "score_pairs"),
        flags=(
            TEXT,
            PAIR,
            Flag("query", "Score each --text as a document for this query.", "TEXT"),
            IMAGE,
            Flag("truncate", "Cut a text that is too long.", value_type=bool),
        ),
    ),
    Task(
        name="generate",
        routes=("/v1/chat/completions", "/v1/completions", "/v1/responses"),
        class_name="Generator",
        methods=("generate", "stream", "reply", "replies"),
        flags=(
            TEXT,
            Flag("no_chat", "Continue --text, without the chat template.", value_type=bool),
            Flag("system", "The system message.", "TEXT"),
            Flag("max_new_tokens", "The longest reply.", "N", int),
            Flag("temperature", "Sample a reply; 0 is greedy.", "T", float),
            Flag("top_k", "Sample from the K likeliest tokens.", "K", int),
            Flag("top_p", "Sample from the likeliest tokens whose probabilities add up to P.", "P", float),
            Flag("min_p", "Sample from the tokens with at least P of the highest probability.", "P", float),
            Flag("seed", "Make a sampled reply repeatable.", "N", int),
            Flag("repetition_penalty", "Above 1, make earlier tokens less likely.", "X", float),
            Flag("num_beams", "Search with this many beams.", "N", int),
            Flag("stop", "End the reply after this text. Repeatable.", "TEXT", is_repeatable=True),
            Flag("json_schema", "Reply in JSON that is valid under this schema: a file, or JSON itself.", "FILE"),
            Flag("regex", "Reply with a text that matches this regular expression.", "PATTERN"),
        ),
        converses=True,
    ),
    Task(
        name="transcribe",
        routes=("/v1/audio/transcriptions",),
        class_name="Transcriber",
        methods=("transcribe",),
        flags=(AUDIO, Flag("language", "What is spoken. Default: detected.", "CODE")),
    ),
)


def find_task(name: str) -> Task | None:
    """Return the task of this name, or None if this release has none."""
    return next((task for task in TASKS if task.name == name), None)


def task_with_method(method: str) -> Task | None:
    """Return the first task whose builds have this method, or None if it is no task's."""
    return next((task for task in TASKS if method in task.methods), None)


def task_names() -> str:
    """Return the names of all tasks, joined by commas, for help texts and messages."""
    return ", ".join(task.name for task in TASKS)
