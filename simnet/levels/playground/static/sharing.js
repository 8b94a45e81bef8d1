// Copies and saves a result, and opens one from a file or from the clipboard.

import { el } from "/static/dom.js";
import { fill } from "./form.js";
import { linkTo, savedIn } from "./history.js";
import { isField } from "./keys.js";
import { $, attempt, say } from "./messages.js";
import { open } from "./results.js";
import { isLevel, onChange, saved, state } from "./state.js";

const FILE_BYTES_MAX = 2 ** 20;

export const pictureOf = (result) => `data:image/png;base64,${result.picture}`;

const asText = (result) => (isLevel(result) ? result.content.join("\n") : JSON.stringify(result.content)) + "\n";

/** What `peerloom generate --json` prints, with the generator's name and inputs. */
const asFile = ({ model, inputs, document }) => new Blob([JSON.stringify({ model, inputs, ...document }) + "\n"], { type: "application/json" });

function copy(text, what) {
  attempt("", async () => {
    await navigator.clipboard.writeText(text);
    say(`Copied ${what}.`);
  });
}

function download(href, extension) {
  const { model, id } = state.result;
  el("a", { href, download: `${model}-${id.slice(0, 8)}.${extension}` }).click();
}

/** The saved result in a link, a saved file, a character's record or a level's rows. */
function parse(text) {
  const model = state.generator.name;
  if (!/^\s*\{\s*"/.test(text)) return savedIn(text.trim()) ?? { model, content: text.replace(/\r?\n$/, "").split(/\r?\n/) };
  const { rows, record, ...rest } = JSON.parse(text);
  return rows || record ? { model, ...rest, content: rows ?? record } : { model, content: rest };
}

async function openText(text) {
  if (await open(parse(text))) fill(saved(state.result));
}

$("copy").onclick = () => copy(asText(state.result), "as text");
$("copy-link").onclick = () => copy(linkTo(state.result), "the link");
$("save").onclick = () => download(URL.createObjectURL(asFile(state.result)), "json");
$("save-picture").onclick = () => download(pictureOf(state.result), "png");
$("open").onclick = () => $("file").click();
$("file").onchange = () => {
  const [file] = $("file").files;
  $("file").value = ""; // So that the same file can be opened again.
  attempt("", async () => {
    if (file.size > FILE_BYTES_MAX) throw new Error(`${file.name} is too large to be a saved result.`);
    await openText(await file.text());
  });
};
addEventListener("paste", ({ target, clipboardData }) => {
  if (state.generator?.version && !isField(target)) attempt("", () => openText(clipboardData.getData("text")));
});

onChange(({ result }) => {
  for (const id of ["copy", "copy-link", "save"]) $(id).disabled = !result;
  $("save-picture").disabled = !result?.picture;
});
