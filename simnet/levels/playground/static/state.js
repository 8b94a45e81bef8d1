// What the page shows. Modules change `state` and call `changed`, and each then draws its own part.
// A result's marks and play are kept for the tab, so they outlast a reload and come back with Undo.

export const state = {
  generators: [],
  generator: null, // The chosen one.
  result: null, // The level or character in view, with its `work`.
  gallery: [],
  isMarking: false, // Whether the arrow keys mark cells, instead of playing.
};

const painters = [];
export const onChange = (paint) => painters.push(paint);

export function changed() {
  if (state.result) remember(state.result.id, state.result.work);
  for (const paint of painters) paint(state);
}

export function remember(key, value) {
  try {
    sessionStorage.setItem(`playground ${key}`, JSON.stringify(value));
  } catch {
    sessionStorage.clear(); // It is full. The results themselves are in the history's addresses.
  }
}

export const recall = (key) => JSON.parse(sessionStorage.getItem(`playground ${key}`));

/** `marks` are cells' numbers or slots' names. `played` is the outcome to store with a rating. */
export const workOn = (result) => recall(result.id) ?? { marks: [], moves: [], startedAt: null, played: {} };

/** All that the daemon needs to show or rate a result again, with any version. */
export function saved({ model, inputs, content, document: { prompt, seed, version } }) {
  return { model, prompt, inputs, seed, version, content };
}

export const isLevel = (result) => Array.isArray(result.content);
export const nounOf = (generator) => (generator.kind === "characters" ? "character" : "level");
