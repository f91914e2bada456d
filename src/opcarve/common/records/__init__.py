"""The results that commands return, as frozen dataclasses, with one file for each subject.

A field's name is its name in the JSON, so it never changes, and a field with `repr=False` is left out of the JSON.
docs/json.md is generated from the docstrings here, so they are written for users.

`manifest` and `task` also describe stored files, `redaction` takes private paths out of a manifest, and `tabular` shows
any record in a notebook.
"""
