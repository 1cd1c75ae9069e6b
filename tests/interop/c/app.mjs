// Runs app.c as WebAssembly. With no C library linked, JavaScript lends its maths.
import { readFileSync } from "node:fs";

const { instance } = await WebAssembly.instantiate(readFileSync(process.argv[2]), { env: Math });
const { memory, data, run } = instance.exports;
const given = readFileSync(0);
const io = new Uint8Array(memory.buffer, data(), given.length);
io.set(given);
run();
process.stdout.write(io);
