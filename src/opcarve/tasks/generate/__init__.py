"""`--task generate`: a prompt or a conversation to its reply, by a decoder or by an encoder-decoder.

    recipe.py           the entries, the settings, and what is compared
    config.py           what is honoured of the model's generation config
    context_length.py   the length of the context window
    chat.py             the chat template, and the conversations that it is verified on
    reply_format.py     how replies mark reasoning and tool calls: response_template.py reads the checkpoint's word for
                        it, and derived_markers.py and derived_calls.py find it in the turns of assistant_turns.py
    reference.py        transformers' `generate`
    comparisons.py      the finished folder against that reference
    js/                 the class of an npm package, for which npm.py and npm_markers.py write the settings

The entries, the KV cache and the engine in C are in shared/engine/.
"""
