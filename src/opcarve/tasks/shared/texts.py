"""The texts that every task on text is verified and calibrated on, besides the user's own samples."""

from importlib.resources import files

SENTENCE = "The ferry leaves at six."
WORD = "Yes"
ODD_SPACING = "  Two  spaces,\ta tab\nand a new line, with CAPITALS and 3.14159. "
MULTILINGUAL = "Ça coûte 5 € à Zürich. Привет, 世界! 🙂"
LONG_SENTENCE = (
    "I did not expect to like the film, and for the first hour I did not; then the story found its feet, the actors "
    "stopped shouting, and by the end I was sorry to leave."
)
QUESTION = "How many people live in the city by the river?"

TEXTS = (SENTENCE, WORD, ODD_SPACING, MULTILINGUAL, LONG_SENTENCE, QUESTION)
LABELLED_TEXTS = {f"the text {text[:24]!r}": text for text in TEXTS}
BENCHMARK_TEXTS = TEXTS * 16
"""What `bench` times a model of text on, if the user gives no samples."""


def calibration_passages() -> list[str]:
    """Return model-written passages of a few hundred tokens: prose, chat, code, sums and other languages."""
    return files(__package__).joinpath("calibration.txt").read_text(encoding="utf-8").rstrip().split("\n=====\n")
