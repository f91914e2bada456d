"""A user's program, written against commit 6c9e55b. It must never need a change."""

import sys

import numpy as np

import opcarve


def show(array):
    print(*(f"{bits:08x}" for bits in array.view(np.uint32).flat))


def main(folder):
    ids, offset = np.array([9, 0, 4]), np.float32([0.5, -1, 2, 0.25])
    with opcarve.load(folder, threads=2, cpu="x86-64-v2") as net:
        assert (net.cpu, net.manifest["name"], net.manifest["format"]) == ("x86-64-v2", "model", 1)
        assert [port.name for port in (*net.inputs, *net.outputs)] == ["ids", "offset", "rows", "twice"]
        assert [port["name"] for port in net.manifest["inputs"]] == ["ids", "offset"]
        show(net(ids, offset=offset)["rows"])
        assert (net.axes["ids:0"].high, net.sizes, net.shape_of(net.inputs[0])) == (8, {0: 3}, (3,))
        steps = []
        net.observe(lambda step, _: steps.append(step))
        show(net.structure(net.run(net.bind(ids, offset)))["rows"])
        assert steps == list(range(len(net.manifest["steps"])))
        net.observe(None)
        try:
            net(np.arange(9), offset)
        except opcarve.InputError as error:
            print(error)
        net.reset()
        show(net(ids[:1], offset)["rows"])
    show(opcarve.run(folder, (ids, offset)).value["twice"])


if __name__ == "__main__":
    main(sys.argv[1])
