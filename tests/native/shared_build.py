"""One build of several functions, for tests that each run one of them on inputs of their own."""

from native.harness import SideBySide, built


class SharedBuild:
    """Builds `examples`, which maps each model to its example inputs. Call it with one of the models and new inputs."""

    def __init__(self, examples):
        self._examples = {model: list(inputs) for model, inputs in examples.items()}
        self.network = built(SideBySide(examples), list(self._examples.values()))

    def __call__(self, model, *inputs):
        all_inputs = self._examples | {model: list(inputs)}
        return self.network(list(all_inputs.values()))[list(all_inputs).index(model)]
