"""`--task transcribe`: speech to text, by Whisper or by a CTC model.

recipe.py    tells the two kinds of model apart
ctc.py       the recipe of a CTC model, with its ctc_reference.py
whisper.py   the recipe of Whisper, with its whisper_settings.py, whisper_reference.py and whisper_script.py
speech.py    the audio that both are verified on, and how transcripts are compared
quality.py   what bounds a quantised build
"""
