export { BadModelError, FieldError, NoModelError, PeerloomError, UsageError } from "./errors.js";
export type { Fallback, Model, ModelOptions, ModelStatus } from "./models/model.js";
export type { Answer, Runtime } from "./models/session.js";
export { MicroNode, type NodeOptions, type NodeStatus } from "./node.js";
export type { Episode } from "./recording/episode.js";
export type { Values } from "./recording/rows.js";
