from opcarve.common.torch_private.inductor_counters import counting


def test_the_counters_are_found_and_start_at_zero():
    with counting() as tally:
        totals = tally.totals()
    assert {"generated_kernel_count", "num_bytes_accessed", "nodes_num_elem", "node_runtimes"} <= totals.keys()
    assert not any(totals.values())
