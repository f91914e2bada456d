"""The machines that a build can be for, and the tools that make and install one.

`targets.py` lists the machines, `cpus.py` their ISA levels, and `bare_metal.py` runs a microcontroller under QEMU.
`compilers.py` finds and runs the C compiler, `object_cache.py` keeps what that has compiled, and `install.py` puts a
finished build in place.
"""
