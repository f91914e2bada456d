"""Finds each depthwise convolution between products, as in MobileNet's inverted residuals, and joins them if that pays.

The tensors on either side of a depthwise convolution are the largest of such a network, and little arithmetic is done
on them. Joined, the block keeps only a few of their rows, which stay in cache.
"""

from dataclasses import dataclass

import torch

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.index import Index, depends_on_data, example, positions
from opcarve.native.ir.program import Computation, DriverCall, Program
from opcarve.native.ir.terms import walk
from opcarve.native.kernels.convolution.depthwise_block import DepthwiseBlock, can_expand, can_project, sizes_of
from opcarve.native.passes.dataflow import merged_origins, readers_of, writers_of


@dataclass(frozen=True, kw_only=True)
class CostRule:
    """A CostRule says which blocks are worth joining, at the example sizes."""

    cache_bytes: int = 1 << 20
    """A core's L2 cache. A depthwise convolution whose input and result fit in it together is left alone."""
    max_weight_bytes: int = 384 << 10
    """The most weights that a block's products may have. Every row reads all of them, from the L2 cache."""
    min_width: int = 12
    """The fewest pixels in an output row. A row is multiplied on its own, and a shorter one has slow, short strips."""
    min_height: int = 8
    """The fewest output rows of one image. Threads share out whole rows, and a dynamic batch may be one image."""
    threads: int = 4
    """The threads for which repeated work is counted. Each expands the rows above its band, the halo, again."""
    flops_per_byte: float = 2.0
    """The arithmetic that takes as long as moving one byte between the L2 and the L3 cache."""

    def pays(self, block: DepthwiseBlock) -> bool:
        sizes = {name: example(size) for name, size in sizes_of(block.depthwise).items()}
        height, width = sizes["down.output"], sizes["across.output"]
        if height < self.min_height or width < self.min_width:
            return False
        pixel_bytes = sizes["columns"] * torch.float32.itemsize
        input_rows = sizes["rows"] // (height * width) * sizes["down.input"]
        input_bytes, result_bytes = input_rows * sizes["across.input"] * pixel_bytes, sizes["rows"] * pixel_bytes
        weight_bytes = sum(_weight_bytes(call) for call in (block.expand, block.project) if call)
        if input_bytes + result_bytes <= self.cache_bytes or weight_bytes > self.max_weight_bytes:
            return False
        if block.expand is None:
            return True
        halo_rows = max(example(block.window_rows) - sizes["down.stride"], 0)
        repeated_flops = example(block.expand.flops) * (self.threads - 1) * halo_rows
        saved_bytes = 2 * input_bytes  # The expanded tensor would be written once, and read once.
        return repeated_flops <= self.flops_per_byte * saved_bytes * input_rows


RULE = CostRule()


def _weight_bytes(product: DriverCall) -> int:
    sizes = sizes_of(product)
    return example(sizes["columns"] * sizes["depth"] * sizes["taps[2].count"]) * torch.float32.itemsize


def _writes_dense_rows(call: DriverCall) -> bool:
    """Return whether a call's result is a float32 temporary that holds its rows in order, and nothing else."""
    store, storage = call.store, call.out.storage
    _, row, column = positions(store.variables)
    rows, columns = (variable.extent for variable in store.variables[1:])
    is_private = storage.role == "temporary" and not (storage.watched or call.out.watched)
    is_dense = storage.count == rows * columns and Load(store.out, store.index).address == row * columns + column
    return is_private and storage.dtype == torch.float32 and is_dense


def _reads_only_through(call: DriverCall, field: str, storage: Buffer, distance: Index) -> bool:
    """Return whether a call reads `storage` by one pointer alone, which moves by `distance` for each row or image."""
    pointers = call.pointers()
    pointer = pointers.pop(field)
    others = walk(call.store.index, call.store.value, *(other.element for other in pointers.values()))
    if any(isinstance(term, Load) and term.buffer.storage is storage for term in others):
        return False
    element = pointer.element
    return element.buffer.storage is storage and element.address == positions(pointer.variables)[-1] * distance


class _BlockFinder:
    """A _BlockFinder follows a program's dataflow from a depthwise convolution to the products that can join it."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._readers, self._writers = readers_of(program), writers_of(program)

    def _feeds_only(self, writer: DriverCall, reader: DriverCall) -> bool:
        storage = writer.out.storage
        is_only_use = self._writers[storage] == [writer] and list(self._readers[storage]) == [reader]
        return is_only_use and writer.region == reader.region and _writes_dense_rows(writer)

    def _expansion(self, depthwise: DriverCall) -> DriverCall | None:
        image = depthwise.pointers()["image"].element.buffer
        call = next(iter(self._writers[image.storage]), None)
        if not (isinstance(call, DriverCall) and can_expand(call) and self._feeds_only(call, depthwise)):
            return None
        _, height, width, channels = image.shape
        is_whole_image = call.job["columns"] == channels and image.storage.count == image.count
        is_read_in_order = _reads_only_through(depthwise, "image", image.storage, height * width * channels)
        return call if is_whole_image and is_read_in_order else None

    def _projection(self, depthwise: DriverCall) -> DriverCall | None:
        storage, sizes = depthwise.out.storage, sizes_of(depthwise)
        call = next(iter(self._readers[storage]), None)
        if not (isinstance(call, DriverCall) and can_project(call) and self._feeds_only(depthwise, call)):
            return None
        is_pointwise = call.job["rows"] == sizes["rows"] and call.job["depth"] == sizes["columns"]
        return call if is_pointwise and _reads_only_through(call, "left", storage, sizes["columns"]) else None

    def _can_wait_for_last(self, block: DepthwiseBlock) -> bool:
        """Return whether no write, such as to state, changes the earlier calls' operands before the block ends."""
        steps = self._program.steps
        end = steps.index(block.calls[-1]) + 1
        for call in block.calls[:-1]:
            later = steps[steps.index(call) + 1 : end]
            written = {step.out.storage for step in later if isinstance(step, Computation)}
            if not written.isdisjoint(buffer.storage for buffer in call.reads()):
                return False
        return True

    def block_around(self, depthwise: DriverCall) -> DepthwiseBlock | None:
        """Return the longest block around a depthwise convolution that can be joined and pays, if there is one."""
        expand, project = self._expansion(depthwise), self._projection(depthwise)
        for before, after in (expand, project), (expand, None), (None, project):
            block = DepthwiseBlock(before, depthwise, after)
            sizes = [size for call in block.calls for size in sizes_of(call).values()]
            if (
                (before or after)
                and not depends_on_data(*sizes)
                and self._can_wait_for_last(block)
                and RULE.pays(block)
            ):
                return block
        return None


def fuse_depthwise_blocks(program: Program) -> None:
    """Replace each block that pays by one call, in the place of its last."""
    finder = _BlockFinder(program)
    for call in program.kernels:
        if isinstance(call, DriverCall) and call.driver == "depthwise" and (block := finder.block_around(call)):
            *earlier, last = block.calls
            joined = block.as_one_call()
            joined.origins = merged_origins(block.calls)
            program.steps = [joined if step is last else step for step in program.steps if step not in earlier]
            finder = _BlockFinder(program)
