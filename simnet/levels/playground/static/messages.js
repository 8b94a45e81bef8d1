// The messages at the foot of the window: what is running, what has been done, and what went wrong.

const MESSAGE_MS = 5000;

export const $ = (id) => document.getElementById(id);

const running = [];
let timer;

export function say(text) {
  $("message").textContent = text;
  clearTimeout(timer);
  timer = setTimeout(() => $("message").replaceChildren(), MESSAGE_MS);
}

/** Run `action`, showing `label` meanwhile. A failure stays in view until the next action. */
export async function attempt(label, action) {
  const entry = { label };
  const showRunning = () => ($("busy").textContent = running.findLast((each) => each.label)?.label ?? "");
  $("notice").replaceChildren();
  if (label) $("message").replaceChildren();
  running.push(entry);
  showRunning();
  try {
    await action();
  } catch (error) {
    $("notice").textContent = error.message.replace(/^./, (first) => first.toUpperCase());
  } finally {
    running.splice(running.indexOf(entry), 1);
    showRunning();
  }
}
