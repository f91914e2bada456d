"""Operator lists for selective builds: one file a format, with its reader and its writer."""
