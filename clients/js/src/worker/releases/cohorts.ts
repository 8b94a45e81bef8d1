// Which versions and values one browser gets. It works that out alone, from a secret that never leaves it.
import { hmacOf, join, viewOf } from "../../bytes.js";
import type { Assignment } from "../../models/signature.js";
import type { AssignedValues } from "../../values.js";
import type { Experiment, Plan } from "./ledger.js";

export type Choice = Pick<Assignment, "version" | "unit">;

const isBelow = (percent: number, salt: Uint8Array, secret: Uint8Array) =>
  viewOf(hmacOf(secret, "cohort", salt)).getBigUint64(0) < (percent / 100) * 2 ** 64;

const unitOf = (id: Uint8Array, secret: Uint8Array) =>
  join([id.subarray(0, 6), hmacOf(secret, "unit", id).subarray(0, 10)]);

/** What this browser's arm gets, and its unit. Undefined if it is in no arm. */
function armOf(experiment: Experiment | null | undefined, secret: Uint8Array) {
  if (!experiment) return undefined;
  let reach = 0;
  for (const [index, { choice, percent }] of experiment.arms.entries()) {
    reach += percent;
    if (isBelow(reach, experiment.id, secret))
      return { choice, unit: join([unitOf(experiment.id, secret), Uint8Array.of(index)]) };
  }
  return undefined;
}

/** Versions to run, best first. A page that has to take a later one is in no group of a trial or an experiment. */
export function choicesOf(
  { stable, trial, scheduled, experiment }: Plan,
  secret: Uint8Array,
  isDue: boolean,
): Choice[] {
  const last = stable ? [{ version: stable }] : [];
  if (scheduled && isDue) return [{ version: scheduled.version }, ...last];
  const arm = armOf(experiment, secret);
  if (arm) return [{ version: arm.choice, unit: arm.unit }, ...last];
  if (!trial || !stable) return last;
  const version = isBelow(trial.percent, trial.salt, secret) ? trial.version : stable;
  return [{ version, unit: unitOf(trial.stage_id, secret) }, ...last];
}

export function valuesOf({ values = [] }: Plan, secret: Uint8Array): AssignedValues {
  return new Map(
    values.map(({ name, json, experiment }) => {
      const arm = armOf(experiment, secret);
      return [name, { json: arm?.choice ?? json, unit: arm?.unit }];
    }),
  );
}
