"""`bench --task`: raw inputs in and answers out, through each runtime's public Python call.

`peers`, `measured` and the runtimes' modules may run in another Python environment, so they import nothing but NumPy
until a runtime is prepared or loaded.
"""
