// Every change goes through one dialog, which shows the broker's refusal in place.

import type { ComponentChildren, JSX } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { toApiError } from "../api";
import { Store } from "../store";
import { Problem, valuesOf } from "./parts";

export interface Field {
  name: string;
  label: string;
  value?: string;
  hint?: string;
  options?: string[];
  isLong?: boolean;
  isOptional?: boolean;
}
export type Values = Record<string, string | undefined>;
export interface Question {
  title: string;
  text?: ComponentChildren;
  fields?: Field[];
  /** Without it, there is only something to read. */
  verb?: string;
  isDangerous?: boolean;
  /** Gives what to tell the viewer, or the next question. */
  run?: (values: Values) => Promise<string | Question>;
}

const question = new Store<Question | undefined>(undefined);
const notice = new Store("");

export const ask = (next: Question): void => question.set(next);
export const REASON: Field = { name: "reason", label: "Reason", hint: "For the audit log", isOptional: true };

export function tell(text: string): void {
  notice.set(text);
  setTimeout(() => notice.value === text && notice.set(""), 6000);
}

/** For what can't be undone: the viewer types the name, and gives a reason. */
export function twice(
  title: string,
  text: ComponentChildren,
  name: string,
  run: (reason: string) => Promise<string>,
): Question {
  return {
    title,
    text,
    verb: title.split(" ")[0],
    isDangerous: true,
    fields: [
      { name: "name", label: `Type ${name} to confirm` },
      { ...REASON, isOptional: false },
    ],
    run: async (values) => {
      if (values.name !== name) throw new Error(`That is not the name. Type ${name}.`);
      if (!values.reason?.trim()) throw new Error("Give a reason.");
      return run(values.reason);
    },
  };
}

export const askTwice = (...parts: Parameters<typeof twice>): void => ask(twice(...parts));

function Input({ field }: { field: Field }): JSX.Element {
  const { name, label, value, hint, options, isLong, isOptional } = field;
  const common = { name, id: `field-${name}`, required: !isOptional };
  return (
    <div class="field">
      <label for={common.id}>{label}</label>
      {options ? (
        <select {...common}>
          {options.map((it) => (
            <option key={it} selected={it === value}>
              {it}
            </option>
          ))}
        </select>
      ) : isLong ? (
        <textarea {...common} rows={5} defaultValue={value} spellcheck={false} />
      ) : (
        <input {...common} defaultValue={value} autocomplete="off" spellcheck={false} />
      )}
      {hint && <small>{hint}</small>}
    </div>
  );
}

function Dialog({ title, text, fields = [], verb, isDangerous, run }: Question): JSX.Element {
  const [element, [problem, setProblem], [isBusy, setBusy]] = [
    useRef<HTMLDialogElement>(null),
    useState(""),
    useState(false),
  ];
  useEffect(() => element.current?.showModal(), []);
  const onSubmit = async (event: SubmitEvent): Promise<void> => {
    event.preventDefault();
    setBusy(true);
    try {
      const outcome = await run?.(valuesOf(event.currentTarget as HTMLFormElement));
      if (typeof outcome === "object") return ask(outcome);
      element.current?.close();
      tell(outcome ?? "");
    } catch (error) {
      setProblem(toApiError(error).message);
    } finally {
      setBusy(false);
    }
  };
  return (
    <dialog
      ref={element}
      onClose={() => question.set(undefined)}
      aria-labelledby="dialog-title"
      class={verb ? "" : "wide"}
    >
      <form onSubmit={onSubmit}>
        <h2 id="dialog-title">{title}</h2>
        {text && <div class="text">{text}</div>}
        {fields.map((field) => (
          <Input key={field.name} field={field} />
        ))}
        {problem && <Problem>{problem}</Problem>}
        <footer class="actions">
          <button type="button" onClick={() => element.current?.close()}>
            {verb ? "Cancel" : "Close"}
          </button>
          {verb && (
            <button type="submit" class={isDangerous ? "danger" : "primary"} disabled={isBusy}>
              {verb}
            </button>
          )}
        </footer>
      </form>
    </dialog>
  );
}

export function Dialogs(): JSX.Element {
  const [open, text] = [question.use(), notice.use()];
  useEffect(() => addEventListener("hashchange", () => question.set(undefined)), []);
  return (
    <>
      {open && <Dialog key={open.title} {...open} />}
      <output class={text ? "notice" : ""}>{text}</output>
    </>
  );
}

export function Action({
  onClick,
  kind,
  children,
}: {
  onClick: () => void;
  kind?: string;
  children: ComponentChildren;
}): JSX.Element {
  return (
    <button type="button" class={kind} onClick={onClick}>
      {children}
    </button>
  );
}
