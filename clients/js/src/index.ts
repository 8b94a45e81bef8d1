export { BadModelError, FieldError, NoModelError, PeerloomError, UsageError } from "./errors.js";
export type { DrawOptions } from "./models/drawing.js";
export type { BatchOptions, Fallback, Model, ModelOptions } from "./models/model.js";
export type { Answer, Runtime } from "./models/session.js";
export type { ModelStatus } from "./models/signature.js";
export { MicroNode, type NodeOptions, type NodeStatus, workerSource } from "./node.js";
export type { Episode } from "./recording/episode.js";
export type { Values } from "./schema.js";
