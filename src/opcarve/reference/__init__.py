"""The one oracle: what eager PyTorch answers, on which inputs, and how near another answer must come.

`build`, `check` and `bench` all ask it. Nothing here knows which runtime is being judged, and the user's model is left
as it was found.
"""
