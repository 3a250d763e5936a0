import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { sessionEnd, signIn, toApiError } from "../api";
import { Problem, valuesOf } from "../ui/parts";

export function SignInPage(): JSX.Element {
  const [[problem, setProblem], ended] = [useState(""), sessionEnd.use()];
  const onSubmit = (event: SubmitEvent): void => {
    event.preventDefault();
    signIn(valuesOf(event.currentTarget as HTMLFormElement).key).catch((error) =>
      setProblem(toApiError(error).message),
    );
  };
  return (
    <main class="sign-in">
      <form class="card" method="post" onSubmit={onSubmit}>
        <h1 class="brand">
          <img src="/console/icon.svg" alt="" />
          Sign in to mq
        </h1>
        <div class="field">
          <label for="key">API key</label>
          <input id="key" name="key" type="password" autocomplete="current-password" required />
          <small>
            It stays in this tab. An administrator makes one with <code>mq cli key create PRINCIPAL</code>
          </small>
        </div>
        {(problem || ended) && <Problem>{problem || `Your session has ended: ${ended}`}</Problem>}
        <button type="submit" class="primary">
          Sign in
        </button>
      </form>
    </main>
  );
}
