// Like child.py, for onnxruntime-web: node child.mjs PACKAGES MODEL FOLDER
// It prints the MiB of the WebAssembly heap. The process would also count V8's compiler, which varies widely.
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { basename, join } from "node:path";

const RUNS = 2;
const ARRAYS = { float32: Float32Array, int64: BigInt64Array };

// The runtime does not export its heap.
let heap;
WebAssembly.Memory = new Proxy(WebAssembly.Memory, {
  construct: (Memory, options) => (heap = new Memory(...options)),
});

const [packages, model, folder] = process.argv.slice(2);
const ort = createRequire(join(packages, "index.js"))("onnxruntime-web");
ort.env.wasm.numThreads = 1;

const inputs = {};
for (const { name, file, type, shape } of JSON.parse(readFileSync(join(folder, "inputs.json")))) {
  const bytes = new Uint8Array(readFileSync(join(folder, file)));
  inputs[name] = new ort.Tensor(type, new ARRAYS[type](bytes.buffer), shape);
}
const files = [`${model}.data`].filter(existsSync);
const externalData = files.map((file) => ({ path: basename(file), data: readFileSync(file) }));
const session = await ort.InferenceSession.create(readFileSync(model), { externalData });

const threadSeconds = () => parseInt(readFileSync("/proc/thread-self/schedstat", "utf8")) / 1e9;
const seconds = [];
let outputs;
for (let run = 0; run < RUNS; run++) {
  const began = threadSeconds();
  outputs = await session.run(inputs);
  seconds.push(threadSeconds() - began);
}
console.log(heap.buffer.byteLength / 2 ** 20);

const tensors = session.outputNames.map((name) => outputs[name]);
tensors.forEach(({ data }, index) => writeFileSync(join(folder, `output_${index}`), data));
const shapes = tensors.map(({ dims }) => dims);
writeFileSync(join(folder, "result.json"), JSON.stringify({ seconds: Math.min(...seconds), shapes }));
