// Every change goes through one dialog, which shows the broker's refusal in place.

import type { ComponentChildren, JSX } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { identity, toApiError } from "../api";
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
  /** Spaces around it are part of it. */
  isExact?: boolean;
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

/** Each has a number, so that it never shares a dialog with the one before. */
const question = new Store<(Question & { number: number }) | undefined>(undefined);
let asked = 0;
const notice = new Store("");

export const ask = (next: Question): void => question.set({ ...next, number: ++asked });
/** What the first click opens or moves would get the second. */
const isSecondClick = (event: MouseEvent): boolean => event.detail > 1;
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
  // The state above is a frame late, which is time enough for a second Enter.
  const status = useRef<"open" | "busy" | "gone">("open");
  useEffect(() => {
    element.current?.showModal();
    return () => {
      status.current = "gone";
    };
  }, []);
  const isGone = (): boolean => status.current === "gone";
  const onSubmit = async (event: SubmitEvent): Promise<void> => {
    event.preventDefault();
    if (!run || status.current !== "open") return;
    const [typed, viewer] = [Object.entries(valuesOf(event.currentTarget as HTMLFormElement)), identity.value];
    const isExact = (name: string): boolean => fields.some((it) => it.name === name && it.isExact);
    status.current = "busy";
    setBusy(true);
    try {
      const outcome = await run(Object.fromEntries(typed.map(([name, it]) => [name, isExact(name) ? it : it.trim()])));
      if (identity.value !== viewer) return;
      if (typeof outcome === "object") return ask(outcome);
      if (!isGone()) question.set(undefined);
      tell(outcome);
    } catch (error) {
      if (!isGone()) setProblem(toApiError(error).message);
      else if (identity.value === viewer) ask({ title: `${title} did not work`, text: toApiError(error).message });
    } finally {
      if (!isGone()) status.current = "open";
      setBusy(false);
    }
  };
  // What has been sent can't be called back, so the dialog stays until there is an answer.
  const onClose = (): void => (status.current === "busy" ? element.current?.showModal() : question.set(undefined));
  return (
    <dialog ref={element} onClose={onClose} aria-labelledby="dialog-title" class={verb ? "" : "wide"}>
      <form onSubmit={onSubmit}>
        <h2 id="dialog-title">{title}</h2>
        {text && <div class="text">{text}</div>}
        {fields.map((field) => (
          <Input key={field.name} field={field} />
        ))}
        {problem && <Problem>{problem}</Problem>}
        <footer class="actions">
          {isBusy && <span class="note">Waiting for the broker…</span>}
          <button type="button" disabled={isBusy} onClick={(event) => isSecondClick(event) || element.current?.close()}>
            {verb ? "Cancel" : "Close"}
          </button>
          {verb && (
            <button
              type="submit"
              class={isDangerous ? "danger" : "primary"}
              disabled={isBusy}
              onClick={(event) => isSecondClick(event) && event.preventDefault()}
            >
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
  useEffect(() => {
    const close = (): void => question.set(undefined);
    addEventListener("hashchange", close);
    // The next person to sign in must not find this one's dialog.
    return () => {
      removeEventListener("hashchange", close);
      close();
      notice.set("");
    };
  }, []);
  return (
    <>
      {open && <Dialog key={open.number} {...open} />}
      <output class={text ? "notice" : ""}>{text}</output>
    </>
  );
}

export function Action({
  onClick,
  kind,
  label,
  children,
}: {
  onClick: () => void;
  kind?: string;
  label?: string;
  children: ComponentChildren;
}): JSX.Element {
  return (
    <button type="button" class={kind} aria-label={label} onClick={(event) => isSecondClick(event) || onClick()}>
      {children}
    </button>
  );
}
