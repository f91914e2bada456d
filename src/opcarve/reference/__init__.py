"""This package is the reference: what eager PyTorch computes, on which inputs, and how near a runtime must come.

`build`, `check` and `bench` all use it. Nothing here knows which runtime is being compared, and the user's model is
left as it was found.

- The inputs: `samples` has the record. `synthetic` varies the examples, with values from `patterns` at lengths from
  `sizes`. `raw_samples` reads `--samples`, `media` preprocesses them, and `user_samples` fits them to the model.
- The expected results: `eager` runs the model, and `snapshot` restores its state. `exported_run` runs its program
  for a second opinion, such as one in float64, on many samples in `lockstep`. `together` does the like for eager calls.
- The comparison: `comparison` tells rounding from a fault, by the rules in `tolerance`. `quality` measures a quantised
  build. `sampled_program` wraps all this for `check`, and `persistent_state` names the state that a runtime must keep.
"""
