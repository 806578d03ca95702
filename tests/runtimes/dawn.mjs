// Stands in for a browser: runs the page of examples/runners/in_browser.py under Node, on Dawn.
// usage: node dawn.mjs FOLDER_WITH_NODE_MODULES ADDRESS
import { createRequire } from "node:module";
import { setFlagsFromString } from "node:v8";
import { run } from "../../examples/runners/in_browser.mjs";

const [home, address] = process.argv.slice(2);
setFlagsFromString("--liftoff-only"); // Node would otherwise spend minutes on optimising the WebAssembly.
const dawn = await import(createRequire(`${home}/`).resolve("webgpu"));
Object.assign(globalThis, dawn.globals);
Object.defineProperty(globalThis, "navigator", { value: { gpu: dawn.create([]), userAgent: "node" } });

// onnxruntime-web's heap is shared memory, from which this binding cannot write. A slice of it is not shared.
const write = GPUQueue.prototype.writeBuffer;
GPUQueue.prototype.writeBuffer = function (target, offset, source, first = 0, count = Infinity) {
  const elements = ArrayBuffer.isView(source) ? source : new Uint8Array(source);
  write.call(this, target, offset, elements.slice(first, first + count));
};

await run(address, `${home}/node_modules/onnxruntime-web/dist/`);
process.exit(0);
