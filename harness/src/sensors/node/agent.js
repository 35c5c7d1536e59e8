// Node.js loads this before a watched program. It starts V8's sampling heap profiler, and a thread that answers the harness on a
// Unix socket in this file's folder. That thread interrupts the main one for each answer, so a loop that never yields is read too.
// Whatever goes wrong here, the program must run on: the harness then gets no answer, and judges it by its pages.
"use strict";

const BYTES_BETWEEN_SAMPLES = 8192;
const LONGEST_WAIT_AT_EXIT_MS = 2000;
// Indices of the flags that the two threads share.
const [IS_CONNECTED, IS_EXITING, HAS_WORKERS] = [0, 1, 2];
// Samples are numbered in order, and this allocation is sure to be sampled. Its number tells how much has been allocated so far.
const CLOCK = "plateauClock";
const READ_CLOCK = `(function ${CLOCK}() { return new Array(32768); })()`;

function startSampling(threads) {
  const session = new (require("inspector").Session)();
  session.connect();
  const flags = new Int32Array(new SharedArrayBuffer(12));
  const helper = new threads.Worker(__filename, {
    env: {},
    execArgv: [],
    resourceLimits: { maxYoungGenerationSizeMb: 3 },
    workerData: { agentFlags: flags },
  });
  helper.on("error", () => Atomics.store(flags, IS_CONNECTED, 0)).unref();
  session.post("HeapProfiler.startSampling", { samplingInterval: BYTES_BETWEEN_SAMPLES });
  process.on("worker", (worker) => worker === helper || Atomics.store(flags, HAS_WORKERS, 1));
  // Node.js prints a line about a debugger if another thread is connected when it exits.
  process.on("exit", () => {
    Atomics.store(flags, IS_EXITING, 1);
    helper.postMessage("exit");
    Atomics.wait(flags, IS_CONNECTED, 1, LONGEST_WAIT_AT_EXIT_MS);
    session.disconnect();
  });
}

// The profile's tree as a list, in which each frame follows its caller.
function flatten({ head, samples }) {
  const frames = [];
  const indices = new Map();
  const visit = ({ id, callFrame: { functionName, url, lineNumber, scriptId }, children }, caller) => {
    if (functionName === CLOCK) return;
    const file = url.startsWith("file:///") ? decodeURIComponent(url.slice("file://".length)) : url;
    const index = frames.push({ caller, function: functionName, file, line: lineNumber + 1, script: Number(scriptId) }) - 1;
    indices.set(id, index);
    children.forEach((child) => visit(child, index));
  };
  head.children.forEach((child) => visit(child, null));
  return {
    frames,
    samples: samples.filter(({ nodeId }) => indices.has(nodeId)).map(({ ordinal, nodeId, size }) => [ordinal, indices.get(nodeId), size]),
    last_sample: samples.reduce((last, { ordinal }) => Math.max(last, ordinal), 0),
  };
}

function serve(threads, flags) {
  const session = new (require("inspector").Session)();
  const call = require("util").promisify(session.post.bind(session));
  let isBetweenSnapshots = false;

  const disconnect = () => {
    session.disconnect();
    Atomics.store(flags, IS_CONNECTED, 0);
    Atomics.notify(flags, IS_CONNECTED);
  };

  // The answer is the snapshot, if one was asked for, and then a line of JSON. The calls are all made at once, so that the
  // program has no time to run between the snapshot and the profile.
  const answer = async (client, request) => {
    if (!Atomics.exchange(flags, IS_CONNECTED, 1) && !Atomics.load(flags, IS_EXITING)) session.connectToMainThread();
    session.removeAllListeners().on("HeapProfiler.addHeapSnapshotChunk", ({ params }) => client.write(params.chunk));
    const [, , { profile }, , { usedSize }] = await Promise.all([
      request === "samples" || call("HeapProfiler.takeHeapSnapshot"),
      call("Runtime.evaluate", { expression: READ_CLOCK, objectGroup: CLOCK, silent: true }),
      call("HeapProfiler.getSamplingProfile"),
      call("Runtime.releaseObjectGroup", { objectGroup: CLOCK }),
      call("Runtime.getHeapUsage"),
    ]);
    const reply = { ...flatten(profile), heap_bytes: usedSize, has_workers: Atomics.load(flags, HAS_WORKERS) === 1 };
    client.write(`\n${JSON.stringify(reply)}`);
    if (request !== "samples") isBetweenSnapshots = request === "first snapshot";
    // Objects keep their ids from one snapshot to the next only while the session lasts.
    if (!isBetweenSnapshots) disconnect();
  };

  const accept = (client) =>
    client.on("error", () => {}).once("data", (request) => {
      answer(client, request.toString()).catch(disconnect).then(() => client.end());
    });
  threads.parentPort.once("message", disconnect);
  require("net").createServer(accept).listen({ path: `${__dirname}/${process.pid}`, exclusive: true });
}

try {
  // Each process that the program starts gets its own agent from the shim.
  const options = (process.env.NODE_OPTIONS || "").replace(`--require "${__filename}" `, "");
  if (options) process.env.NODE_OPTIONS = options;
  else delete process.env.NODE_OPTIONS;

  const threads = require("worker_threads");
  if (threads.isMainThread) startSampling(threads);
  else if (require.main === module) serve(threads, threads.workerData.agentFlags);
} catch (error) {
  // This Node.js is too old, or was built without its inspector.
}
