"""Let products of dequantised levels read the levels themselves, and write levels where their result is rounded."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from opcarve.common.torch_private.programs import storage_of
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import assign, building, result_of
from opcarve.native.ir.index import product
from opcarve.native.ir.program import Computation, Program, Step
from opcarve.native.ir.quantization import Quantize, QuantizedConvolution
from opcarve.native.ir.steps import Convolution, MatMul, Window
from opcarve.native.ir.weights import Weights
from opcarve.native.kernels.convolution.direct import without_padding
from opcarve.native.kernels.formats.filters import Int8Filters, own_format
from opcarve.native.passes.fuse import remove_dead
from opcarve.native.passes.int8_epilogues import Chain, chain_after
from opcarve.native.passes.quantised_tensors import Grids


def _image_of(step: Computation) -> Buffer:
    return without_padding(step.image, step.window)[0] if isinstance(step, Convolution) else step.reads()[0]


def keep_own_levels(programs: Sequence[Program], weights: Weights) -> None:
    """A weight that arrived in int8 stays so, with its own scales, if all that it multiplies is levels."""
    scaled = [(program, Grids(program)) for program in programs if program.dequantised]
    scales = {storage_of(tensor): own for program in programs for tensor, own in program.dequantised.items()}
    for weight in weights if scaled else ():
        known = scales.get(storage_of(weight.tensor))
        on_grids = all(any(grids.of(_image_of(step)) for _, grids in scaled) for step in weight.readers)
        if known is not None and on_grids and (own := own_format(weight, known)):
            weight.format, weight.estimated_error, weight.note = own, 0.0, None


def _as_image(rows: Buffer) -> Buffer:
    """[..., depth] as [1, depth, rows], over which a matrix product is a convolution of one tap."""
    return views.move_axis(views.reshape(rows, (1, product(rows.shape[:-1]), rows.shape[-1])), -1, 1)


def _on_levels(step: Convolution | MatMul, chain: Chain | None, grids: Grids) -> Buffer:
    """Add the step's counterpart, and return its result in the step's shape."""
    source = _image_of(step)
    qparams, image = grids.of(source), grids.codes(source)
    assert qparams
    addend = chain.addend if chain else None
    addend_qparams = grids.of(addend) if addend else None
    if addend and addend_qparams:
        addend = grids.codes(addend)
    if isinstance(step, Convolution):
        window = replace(step.window, before=without_padding(step.image, step.window)[1])
        new = QuantizedConvolution(image, step.filters, window, step.groups, step.area, qparams=qparams)
    else:
        image, addend = _as_image(image), addend and _as_image(addend)
        filters = views.reshape(views.move_axis(step.right, 0, 1), (*step.right.shape[::-1], 1))
        new = QuantizedConvolution(image, filters, Window([1], [1], [0], [1]), 1, image.shape[2:], qparams=qparams)
    new.weight, new.addend, new.addend_qparams = step.weight, addend, addend_qparams
    if chain:
        new.epilogue, new.requantize = chain.epilogue, chain.requantize
        chain.requantize.codes_transposed = isinstance(step, MatMul)
    result = result_of(new)
    return result if isinstance(step, Convolution) else views.reshape(views.move_axis(result, 1, -1), step.shape())


def _readers(program: Program) -> Mapping[Buffer, list[Step]]:
    readers = defaultdict(list)
    for step in program.steps:
        for buffer in dict.fromkeys(step.reads()):
            readers[buffer].append(step)
    return readers


def multiply_levels(program: Program) -> None:
    """A product that rounds its own result takes the place of that `Quantize`, where its addend is ready too."""
    products = [
        step
        for step in program.steps
        if isinstance(step, Convolution | MatMul) and isinstance(step.format, Int8Filters)
    ]
    if not products:
        return
    remove_dead(program)  # What read a tensor before it was rounded must not count as a reader.
    grids, readers = Grids(program), _readers(program)
    # Of two products that are added, the later one does the addition.
    chains: dict[Quantize, Chain] = {
        chain.requantize: chain for step in products if (chain := chain_after(step, readers))
    }
    moved = {chain.head for chain in chains.values()}
    inside = {part for chain in chains.values() for part in chain.parts}
    steps, program.steps = program.steps, []
    with building(program) as builder:
        for step in steps:
            if isinstance(step, Quantize) and (chain := chains.get(step)):
                builder.inherit_from(step)
                parts = chain.head, *chain.parts, step
                builder.origins = tuple(dict.fromkeys(each for part in parts for each in part.origins))
                assign(step.out, _on_levels(chain.head, chain, grids))
            elif step in moved or step in inside:
                continue
            elif step in products:
                assert isinstance(step, Convolution | MatMul)
                builder.inherit_from(step)
                assign(step.out, _on_levels(step, None, grids))
            else:
                program.steps.append(step)
