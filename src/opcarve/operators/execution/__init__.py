"""Running a model through ordered handlers: plan, partition, prepare, call."""
