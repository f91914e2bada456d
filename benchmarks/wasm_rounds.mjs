// This script times the models that wasm.py prepared, in turns, and prints the times as JSON.
import { readFileSync, readdirSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

const WARM_UP_ROUNDS = 8; // V8 starts with baseline code, and optimises what it sees running.
const ARRAYS = { float32: Float32Array, int64: BigInt64Array };

const [folder, rounds] = process.argv.slice(2);
const file = (name) => readFileSync(join(folder, name));
const array = (name, dtype) => new ARRAYS[dtype](new Uint8Array(file(name)).buffer);
const specs = JSON.parse(file("inputs.json"));
const inputs = specs.map((spec, index) => ({ ...spec, data: array(`input${index}`, spec.dtype) }));
const expected = array("expected", "float32");

const { load, signature } = await import(pathToFileURL(join(folder, "build/model.js")));
const model = await load();
const named = Object.fromEntries(inputs.map((input) => [input.name, input]));
const runners = new Map([["opcarve", () => model.run(named)[signature.outputs[0].name].data]]);

const ort = createRequire(join(folder, "any.js"))("onnxruntime-web");
ort.env.wasm.numThreads = 1;
const refused = {};
const paths = readdirSync(folder);
for (const name of paths.filter((path) => path.endsWith(".onnx"))) {
  const externalData = paths.filter((path) => path.startsWith(`${name}.`)).map((path) => ({ path, data: file(path) }));
  try {
    const options = { executionProviders: ["wasm"], graphOptimizationLevel: "all", externalData };
    const session = await ort.InferenceSession.create(file(name), options);
    const tensors = inputs.map(({ dtype, data, shape }) => new ort.Tensor(dtype, data, shape));
    const feeds = Object.fromEntries(session.inputNames.map((input, index) => [input, tensors[index]]));
    await session.run(feeds);
    runners.set(`onnxruntime-web ${name}`, async () => (await session.run(feeds))[session.outputNames[0]].data);
  } catch (error) {
    refused[`onnxruntime-web ${name}`] = error.message;
  }
}

const order = [...runners.keys()];
const runs = Object.fromEntries(order.map((name) => [name, { ms: [], error: 0 }]));
for (let round = -WARM_UP_ROUNDS; round < rounds; round++) {
  for (const name of order) {
    const start = performance.now();
    const output = await runners.get(name)();
    if (round >= 0) runs[name].ms.push(performance.now() - start);
    runs[name].error = expected.reduce((max, value, index) => Math.max(max, Math.abs(value - output[index])), 0);
  }
  order.push(order.shift());
}
console.log(JSON.stringify({ node: process.versions.node, runs, refused }));
