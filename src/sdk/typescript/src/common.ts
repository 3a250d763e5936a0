// What both entry points export.

export type { Api } from "./api.js";
export type { Consumer, ConsumerOptions } from "./consumer.js";
export {
  AccessError,
  ApiError,
  ConflictError,
  MqError,
  NoAnswerError,
  NotFoundError,
  SkippedError,
  UnreachableError,
} from "./errors.js";
export type { Producer } from "./producer.js";
export type { Message, RecordOptions, Stored } from "./records.js";
export type { TailOptions } from "./tail.js";
export type { ClientOptions } from "./transport.js";
export type * as types from "./types.js";
