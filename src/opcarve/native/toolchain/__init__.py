"""The machines that a build can be for, their compilers, and putting a finished build in place."""
