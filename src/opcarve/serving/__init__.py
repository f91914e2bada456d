"""The HTTP server of `opcarve serve`, on Starlette and uvicorn. Nothing here imports torch.

    server.py, connection.py   the listening socket and its thread, and the deadlines of one connection
    guard.py                   who may ask: the checks of `Host`, `Origin` and the API key
    app.py, openapi.py         the table of routes, and the document that describes it
    dispatch.py                one request, from its body to its answer, or until its client leaves
    service.py                 what a task provides: a `Service` for each loaded build, with its `Endpoint`s
    tasks/                     a module or a folder for each task that has routes in the registry
    cores.py                   the turns that models take on the cores
    worker.py, jobs.py         a thread for a model whose work is batched, and threads for work that is not
    batching.py                gathering the texts of many requests into batches
    errors.py, limits.py       OpenAI's error body, and every stated limit
    metrics.py                 what `/metrics` reports
    page/                      the page at `/`

One thread runs the event loop, which parses requests and writes answers. Models compute on threads of their own.
"""
