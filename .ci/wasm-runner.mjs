// Runs a Rust test binary that was built for wasm32-unknown-unknown. It cannot print, and a failure is a trap.
import { readFileSync } from "node:fs";

const { instance } = await WebAssembly.instantiate(readFileSync(process.argv[2]));
process.exitCode = instance.exports.main(0, 0);
console.log(`the WebAssembly tests ended with status ${process.exitCode}`);
