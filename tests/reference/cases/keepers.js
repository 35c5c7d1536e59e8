// Handles requests, and keeps something of each in the way that the first argument names. The second is the bytes to keep in a second.
const [way, bytesPerSecond] = process.argv.slice(2);

class Store {
  byTenant = { [["secret", "tenant"].join("_")]: [] };
  uploads = new Map();
}
const store = new Store();
const table = [];

function handle(id) {
  const reply = JSON.stringify(Array.from({ length: 200 }, (_, index) => ({ id, index })));
  if (way === "blocking") Object.values(store.byTenant)[0].push({ id, tokens: new Array(250).fill(id) });
  if (way === "buffers") store.uploads.set(id, { id, tags: new Array(10).fill(id), body: Buffer.alloc(10_000, 1) });
  return reply;
}

function loadRow(id) {
  table.push(new Array(2500).fill(id));
}

function keepPace(start) {
  while (table.length * 8000 < (bytesPerSecond * (Date.now() - start)) / 1000) table.push(new Array(1000).fill(0));
}

async function main() {
  const pause = () => new Promise((resolve) => setTimeout(resolve, 1));
  for (let id = 0; way === "table" && id < 500; id++) await pause(loadRow(id));
  const start = Date.now();
  for (let id = 0; id < 4000; id++) {
    handle(id);
    if (way === "paced") keepPace(start);
    if (way === "blocking") Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1);
    else await pause();
  }
  console.log(`options: ${process.env.NODE_OPTIONS}`);
  process.exit(0);
}
main();
