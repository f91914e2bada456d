const SIDE = 32;
const canvas = document.querySelector("canvas").getContext("2d", { willReadFrequently: true });
const hue = document.querySelector("input");
const status = document.querySelector("[role=status]");

function draw() {
  canvas.fillStyle = `hsl(${hue.value} 80% 50%)`;
  canvas.fillRect(0, 0, SIDE, SIDE);
  canvas.fillStyle = `hsl(${Number(hue.value) + 150} 80% 60%)`;
  canvas.fillRect(6, 10, 14, 16);
}

/** The canvas interleaves red, green, blue and alpha. The model takes three planes of values from -1 to 1. */
function planes() {
  const { data } = canvas.getImageData(0, 0, SIDE, SIDE);
  const pixels = SIDE * SIDE;
  return Float32Array.from({ length: 3 * pixels }, (_, at) => data[4 * (at % pixels) + Math.floor(at / pixels)] / 127.5 - 1);
}

function row(score, label) {
  const line = document.createElement("tr");
  line.innerHTML = `<th>Class ${label}</th><td><meter max="0.3" value="${score}"></meter></td><td>${score.toFixed(4)}</td>`;
  return line;
}

function classify(model) {
  draw();
  const image = planes();
  const start = performance.now();
  const { output } = model.run({ image });
  status.textContent = `Ran in ${(performance.now() - start).toFixed(1)} ms.`;
  document.querySelector("tbody").replaceChildren(...Array.from(output.data, row));
}

try {
  const { load } = await import("./build/model.js");
  const model = await load();
  hue.disabled = false;
  hue.addEventListener("input", () => classify(model));
  classify(model);
} catch (error) {
  status.textContent = `The model did not load: ${error.message}. README.md says how to build it.`;
}
