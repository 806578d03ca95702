// The half of in_browser.py that runs in the page.
const RUNNER_FAILS = 1;
const MODEL_FAILS = 65;
const ARRAYS = {
  float32: Float32Array, float64: Float64Array, float16: Uint16Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};

export async function run(base, libraryFolder = `${base}library/`) {
  const address = (path, query) => `${base}${path}?${new URLSearchParams(query)}`;
  const json = async (path, query) => (await fetch(address(path, query))).json();
  const bytes = async (path, query) => (await fetch(address(path, query))).arrayBuffer();
  const post = (path, query, body = "") => fetch(address(path, query), { method: "POST", body });
  const modelFile = async (name) => new Uint8Array(await bytes(`model/${encodeURIComponent(name)}`));

  let statusOnError = RUNNER_FAILS;
  try {
    const adapter = await navigator.gpu?.requestAdapter();
    if (!adapter?.features.has("shader-f16")) throw new Error("This browser has no WebGPU adapter with shader-f16.");
    const job = await json("job");
    const ort = await import(libraryFolder + job.library);
    ort.env.wasm.numThreads = 1;
    const externalData = [];
    for (const path of job.files.filter((name) => name !== job.model)) externalData.push({ path, data: await modelFile(path) });
    const model = await modelFile(job.model);

    statusOnError = MODEL_FAILS;
    const session = await ort.InferenceSession.create(model, { executionProviders: ["webgpu"], externalData, logSeverityLevel: 3 });
    for (const file of job.feeds) {
      const feed = {};
      for (const [name, type, shape] of await json("feed", { file })) {
        feed[name] = new ort.Tensor(type, new ARRAYS[type](await bytes("feed", { file, name })), shape);
      }
      for (const [name, { type, dims, data }] of Object.entries(await session.run(feed))) {
        const raw = new Uint8Array(data.buffer, data.byteOffset, data.byteLength).slice();
        await post("output", { name, type, shape: JSON.stringify(dims) }, raw);
      }
      await post("save", { file });
    }
    await post("exit", { status: 0 });
  } catch (error) {
    await post("exit", { status: statusOnError }, String(error.message ?? error));
  }
}
