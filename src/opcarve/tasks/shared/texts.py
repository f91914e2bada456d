"""The texts that every task on text is verified on, before the user's own samples."""

TEXTS = (
    "The ferry leaves at six.",
    "Yes",
    "  Two  spaces,\ta tab\nand a new line, with CAPITALS and 3.14159. ",
    "Ça coûte 5 € à Zürich. Привет, 世界! 🙂",
    "I did not expect to like the film, and for the first hour I did not; then the story found its feet, the actors "
    "stopped shouting, and by the end I was sorry to leave.",
    "How many people live in the city by the river?",
)

STANDARD_TEXTS = {f"the text {text[:24]!r}": text for text in TEXTS}
