"""The C compiler: graph passes, lowering to loops, fusion, memory planning, emission and verification."""
