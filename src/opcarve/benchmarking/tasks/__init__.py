"""The harness of `bench --task`: raw inputs in and answers out, through each runtime's public Python call.

    rounds.py     prepares and starts a process for each runtime, and lets them take turns
    measured.py   the jobs that run inside such a process
    peers.py      finds a runtime by name

The workload and the peers themselves are each task's own, in `opcarve/tasks/NAME/`. A measured process may run in
another Python environment, so measured.py and peers.py import nothing but NumPy until a runtime is prepared or loaded.
"""
