"""The generation engine, which every task that generates tokens is built on. Nothing here knows an architecture.

The model becomes the entry `decode`, which computes one step of flat rows, and `encode` if it has an encoder:

    entries.py            makes those entries, in the first form that gives the model's own logits
    step.py               the inputs of a step, and the modules that are exported
    kv_cache.py           where each layer's keys and values lie in the pages, and how they are written and read
    attention.py          takes over the model's attention, through transformers' attention interface
    spelled_attention.py  takes it over where the model spells it out instead
    cache_layers.py       the cache object that transformers' model is handed
    recurrent_states.py   the states of recurrent layers, in a slot for each sequence
    recurrent_modules.py  traces the modules that keep those states, so that a step may hold a chunk of a prompt
    recurrences.py        finds the recurrences in such a trace, and makes each a loop over the rows
    longrope.py           LongRoPE, whose factors are chosen for each row
    eager.py, samples.py  calls of the entries in PyTorch, and the real ones on which a build is calibrated

The engine itself is C, which c_api.py hands to the compiler:

    c/generate.h.jinja    its public functions
    c/engine_step.h       a step, and what becomes of its logits
    c/scheduler.h         which rows run in it, and what gives way when memory is short
    c/engine.h            its life in a context: its limits, and the requests that come and go
    c/batch.h             laying those rows out, and running the entries
    c/request.h           a reply in progress, and the choice of its next token
    c/beams.h, c/prompt_lookup.h, c/stop_strings.h
    c/prefix_cache.h      the finished sequences and checkpoints, whose prefixes are reused
    c/sequence.h, c/page_pool.h   a sequence's share of each kind of cache, and the pages behind it
    c/options.h, c/filters.h, c/sampling.h   checking a request, transformers' rules, and the filters beneath them
    c/generator.h         what a build knows of its model
    js/                   the methods by which a WebAssembly module calls the engine
    wasm_structs.py       where the fields of the public structs lie in such a module
"""
