"""Lets products of quantised tensors read the codes themselves, and write codes where their result is quantised."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import assign, building, result_of
from opcarve.native.ir.index import product
from opcarve.native.ir.program import Computation, Program, Step
from opcarve.native.ir.quantization import Quantize, QuantizedConvolution
from opcarve.native.ir.steps import Convolution, MatMul, Window
from opcarve.native.kernels.convolution.direct import without_padding
from opcarve.native.passes.dataflow import merged_origins, remove_dead
from opcarve.native.passes.int8_epilogues import Chain, chain_after
from opcarve.native.passes.quantised_tensors import QuantisedTensors


def input_of(step: Computation) -> Buffer:
    """Return what a step multiplies by its weight, without any zero padding that its driver can add."""
    return without_padding(step.image, step.window)[0] if isinstance(step, Convolution) else step.reads()[0]


def _as_image(rows: Buffer) -> Buffer:
    """Return [..., depth] as [1, depth, rows], over which a matrix product is a convolution of one tap."""
    return views.move_axis(views.reshape(rows, (1, product(rows.shape[:-1]), rows.shape[-1])), -1, 1)


def _add_int8_product(step: Convolution | MatMul, chain: Chain | None, tensors: QuantisedTensors) -> Buffer:
    """Add the step's counterpart on codes, and return its result in the step's shape."""
    source = input_of(step)
    qparams, image = tensors.qparams(source), tensors.codes(source)
    assert qparams
    addend = chain.addend if chain else None
    addend_qparams = tensors.qparams(addend) if addend else None
    if addend and addend_qparams:
        addend = tensors.codes(addend)
    if isinstance(step, Convolution):
        _, before = without_padding(step.image, step.window)
        window = replace(step.window, before=before)
        quantised = QuantizedConvolution(image, step.filters, window, step.groups, step.area, qparams=qparams)
    else:
        image, addend = _as_image(image), addend and _as_image(addend)
        filters = views.reshape(views.move_axis(step.right, 0, 1), (*step.right.shape[::-1], 1))
        one_tap = Window([1], [1], [0], [1])
        quantised = QuantizedConvolution(image, filters, one_tap, 1, image.shape[2:], qparams=qparams)
    quantised.weight = step.weight
    quantised.addend, quantised.addend_qparams = addend, addend_qparams
    if chain:
        quantised.epilogue, quantised.requantize = chain.epilogue, chain.requantize
        chain.requantize.codes_transposed = isinstance(step, MatMul)
    result = result_of(quantised)
    return result if isinstance(step, Convolution) else views.reshape(views.move_axis(result, 1, -1), step.shape())


def _readers(program: Program) -> Mapping[Buffer, list[Step]]:
    """Return the steps that read each buffer, typed ones included."""
    readers = defaultdict(list)
    for step in program.steps:
        for buffer in dict.fromkeys(step.reads()):
            readers[buffer].append(step)
    return readers


def multiply_codes(program: Program) -> None:
    """Replace each product whose weight's format reads codes by a `QuantizedConvolution`.

    One that also quantises its result takes the place of that `Quantize`, where its addend is ready too.
    """
    products = [
        step
        for step in program.steps
        if isinstance(step, Convolution | MatMul) and step.format and step.format.reads_codes
    ]
    if not products:
        return
    remove_dead(program)  # What read a tensor before it was quantised must not count as a reader.
    tensors, readers = QuantisedTensors(program), _readers(program)
    chains: dict[Quantize, Chain] = {}
    for head in products:
        if chain := chain_after(head, readers):
            chains[chain.requantize] = chain  # Of two products that are added, the later one does the addition.
    absorbed = {step for chain in chains.values() for step in (chain.head, *chain.loops)}
    steps, program.steps = program.steps, []
    with building(program) as builder:
        for step in steps:
            if isinstance(step, Quantize) and (chain := chains.get(step)):
                builder.inherit_from(step)
                builder.origins = merged_origins([chain.head, *chain.loops, step])
                assign(step.out, _add_int8_product(chain.head, chain, tensors))
            elif step in absorbed:
                continue
            elif step in products:
                assert isinstance(step, Convolution | MatMul)
                builder.inherit_from(step)
                assign(step.out, _add_int8_product(step, None, tensors))
            else:
                program.steps.append(step)
