"""The catalog says what is installed: the dispatcher's contents, and what each target declares that it supports.

- The dispatcher: `census` reads it into a snapshot, `snapshots` stores one, `changes` compares two, and
  `compatibility` holds a model against one. `extensions` loads the user's own operators first.
- The support table: `support_table` builds it from `targets/`. Most targets are a `declared.DeclaredSupport`, and
  `partial_support` says which arguments an operator is limited to.
- Sample calls, on which an operator is tried: `samples` defines them, `survey` finds them and `opinfo` caches them.
- Single operators: `overloads`, `decompositions` and `filters`.
"""
