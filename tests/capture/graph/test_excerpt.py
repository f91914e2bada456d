"""An excerpt of a program computes what those calls compute in the model."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cases.edge_cases import Fn
from opcarve.capture.graph.excerpt import excerpt
from opcarve.capture.graph.recording import record_values
from opcarve.capture.pipeline import capture
from opcarve.reference.synthetic import probe_inputs

STEPS = [
    torch.sin,
    lambda x: x.add_(1),
    lambda x: x.t().contiguous().t(),
    lambda x: x.sort(1)[0],
    lambda x: x.flatten().reshape(x.shape[0], -1),
    lambda x: x * torch.arange(x.shape[0])[:, None],
]


@settings(max_examples=10)
@given(st.lists(st.sampled_from(range(len(STEPS))), min_size=1, max_size=4), st.integers(0, 99))
def test_any_suffix_of_a_model_gives_the_models_result_at_each_size(steps, cut):
    def model(x):
        x = x.cos()
        for step in steps:
            x = STEPS[step](x)
        return x.exp()

    captured = capture(Fn(model), (torch.linspace(-2, 2, 12).reshape(3, 4),), dynamic=["inputs_0:0=1..8"])
    samples = probe_inputs(captured.program, captured.inputs)
    calls = [call.node for call in captured.calls if isinstance(call.node.meta["val"], torch.Tensor | tuple)]
    recordings = [record_values(captured.program, sample) for sample in samples]
    program, inputs = excerpt(calls[cut % len(calls) :], recordings, ())
    assert [sample[0].shape[0] for sample in samples] == [3, 4]
    for whole, part in zip(samples, inputs, strict=True):
        torch.testing.assert_close(program.module()(*part)[0], model(*whole))
