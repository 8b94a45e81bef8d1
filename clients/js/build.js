// Builds dist/. Given a folder, it also copies the package and ONNX Runtime there, for a page that has no bundler.
// Usage: npm run build [-- FOLDER]
import { copyFile, mkdir, readdir, readFile, writeFile } from "node:fs/promises";
import { basename, join, resolve } from "node:path";
import { build } from "esbuild";

const RUNTIME = ["ort.wasm.bundle.min.mjs", "ort-wasm-simd-threaded.wasm"];
const common = { bundle: true, minify: true, target: "es2022", metafile: true, legalComments: "none" };

/** The licence of each package that the bundles hold. */
async function notices(inputs) {
  const folders = new Set(inputs.flatMap((path) => path.match(/.*node_modules\/(@[^/]+\/)?[^/]+/)?.[0] ?? []));
  const names = new Map(); // By licence text, which many packages share.
  for (const folder of folders) {
    const { name, version, license } = JSON.parse(await readFile(join(folder, "package.json")));
    const files = (await readdir(folder)).filter((file) => /^(licen[cs]e|notice)/i.test(file));
    const texts = await Promise.all(files.map((file) => readFile(join(folder, file), "utf8")));
    const text = texts.join("\n");
    names.set(text, (names.get(text) ?? new Set()).add(`== ${name} ${version} (${license})\n`));
  }
  return [...names].map(([text, each]) => `${[...each].join("")}\n${text}`).join("\n\n");
}

const worker = await build({ ...common, entryPoints: ["src/worker/main.ts"], write: false });
// The page carries the worker as text, so that the package is one file to any bundler or CDN.
const define = { WORKER_SOURCE: JSON.stringify(worker.outputFiles[0].text) };
const page = await build({
  ...common,
  entryPoints: ["src/index.ts"],
  outfile: "dist/peerloom.js",
  format: "esm",
  define,
});
const outputs = [worker, page].flatMap((result) => Object.values(result.metafile.outputs));
await writeFile("dist/NOTICES.txt", await notices(outputs.flatMap((output) => Object.keys(output.inputs))));
await copyFile("../../LICENSE", "dist/LICENSE");

if (process.argv[2]) {
  const folder = resolve(process.env.INIT_CWD ?? ".", process.argv[2]);
  const runtime = RUNTIME.map((name) => `node_modules/onnxruntime-web/dist/${name}`);
  await mkdir(folder, { recursive: true });
  for (const file of ["dist/peerloom.js", "dist/NOTICES.txt", ...runtime]) {
    await copyFile(file, join(folder, basename(file)));
  }
}
