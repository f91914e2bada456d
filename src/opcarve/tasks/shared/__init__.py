"""What several tasks need.

Reading a model's files, and refusing the settings that a task does not honour:

    checkpoint.py           the files, the config, the tokenizer and the weights
    audit.py                collects every cause for refusal
    weights.py              missing and unexpected weights
    generation_config.py, processors.py, sentence_files.py   the settings of each kind of file

Making entries:

    text_encoder.py, text_lengths.py   a model that gives one row for each text
    engine/                            a model that generates tokens, and the engine in C that drives it

Comparing with a reference:

    texts.py                the standard texts
    measures.py             how near a quantised build must come
    word_errors.py          the word error rate
    sentence_reference.py   loading sentence-transformers
"""
