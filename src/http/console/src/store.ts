import { useEffect, useState } from "preact/hooks";

/** A value that any module can set, and any component can follow. */
export class Store<T> {
  private listeners = new Set<(value: T) => void>();

  constructor(public value: T) {}

  set(value: T): void {
    this.value = value;
    for (const listener of this.listeners) listener(value);
  }

  use(): T {
    const [, update] = useState<T>(this.value);
    useEffect(() => {
      this.listeners.add(update);
      update(this.value);
      return () => {
        this.listeners.delete(update);
      };
    }, []);
    return this.value;
  }
}
