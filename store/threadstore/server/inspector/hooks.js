// Asynchronous state. A response only reaches the component that requested it, and only while its key is current.

import { ApiError, readEvents, sendRequest } from "./api.js";
import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "./ui.js";

const MAX_RECONNECT_DELAY_MS = 10_000;

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Equal data keeps its identity, so that a reload which changes nothing renders nothing. */
function mergeUpdate(state, update) {
  const isUnchanged = update.dataKey === state.dataKey && JSON.stringify(update.data) === JSON.stringify(state.data);
  return { ...state, ...update, ...(isUnchanged && { data: state.data }) };
}

/**
 * Return `{ data, error, isCurrent, reload }` for `load(signal)`, which is not called while it is falsy.
 *
 * A change of `key` aborts the request in flight. A change of `version` reloads after that request instead, so that a
 * busy thread cannot starve it. `data` stays until it is replaced, and `isCurrent` says whether it belongs to `key`.
 */
export function useResource(load, key, version, minIntervalMs = 100) {
  const [state, setState] = useState({});
  const latestLoad = useRef();
  latestLoad.current = load;
  const keyJson = JSON.stringify([Boolean(load), key]);
  const loader = useMemo(() => {
    const controller = new AbortController();
    let isLoading = false, isStale = false;
    async function reload() {
      isStale = true;
      if (isLoading) return;
      isLoading = true;
      while (isStale && latestLoad.current && !controller.signal.aborted) {
        isStale = false;
        const startTime = performance.now();
        const update = await latestLoad.current(controller.signal).then(
          (data) => ({ data, dataKey: keyJson, error: null }),
          (error) => ({ error, errorKey: keyJson }),
        );
        if (!controller.signal.aborted) setState((previous) => mergeUpdate(previous, update));
        // A slow request is repeated less often, so that a busy thread does not keep the server occupied.
        if (!update.error) await sleep(Math.max(minIntervalMs, performance.now() - startTime));
      }
      isLoading = false;
    }
    return { controller, reload };
  }, [keyJson]);
  useLayoutEffect(() => () => loader.controller.abort(), [loader]);
  useLayoutEffect(() => void loader.reload(), [loader, version]);
  const error = state.errorKey === keyJson ? state.error : null;
  return { data: state.data, error, isCurrent: state.dataKey === keyJson, reload: loader.reload };
}

/** Return `{ start, retry, dismiss, isPending, result, error }` for a write, which never runs twice at once. */
export function useAction(action) {
  const [state, setState] = useState({});
  const isPending = useRef(false);
  async function start(...args) {
    if (isPending.current) return;
    isPending.current = true;
    setState({ isPending: true });
    setState(await action(...args).then((result) => ({ result }), (error) => ({ error, args })));
    isPending.current = false;
  }
  return { ...state, start, retry: () => start(...state.args), dismiss: () => setState({}) };
}

function useIsVisible() {
  const [isVisible, setIsVisible] = useState(!document.hidden);
  useEffect(() => {
    const updateVisibility = () => setIsVisible(!document.hidden);
    document.addEventListener("visibilitychange", updateVisibility);
    return () => document.removeEventListener("visibilitychange", updateVisibility);
  }, []);
  return isVisible;
}

/**
 * Call `onEvent(name, data)` for each event at `path` until one is named `end`, and return `{ error, reconnect }`.
 *
 * The stream reconnects after a failure. It is closed in a hidden tab, because all tabs share six HTTP/1.1 connections.
 */
export function useEventStream(path, onEvent) {
  const [error, setError] = useState(null);
  const [connectionCount, setConnectionCount] = useState(0);
  const latestOnEvent = useRef();
  latestOnEvent.current = onEvent;
  const isVisible = useIsVisible();
  const reconnect = () => setConnectionCount((count) => count + 1);
  useEffect(() => {
    if (!isVisible) return;
    const controller = new AbortController();
    const { signal } = controller;
    async function followStream() {
      for (let delay = 500; !signal.aborted; delay = Math.min(delay * 2, MAX_RECONNECT_DELAY_MS)) {
        try {
          const response = await sendRequest(path, { signal });
          setError(null);
          for await (const [name, data] of readEvents(response)) {
            delay = 500;
            latestOnEvent.current(name, data);
            if (name === "end") return;
          }
          throw new ApiError(0, "The server closed the connection.");
        } catch (failure) {
          if (signal.aborted) return;
          setError(failure);
          if (failure.status === 401) return;
        }
        await sleep(delay);
      }
    }
    followStream();
    addEventListener("online", reconnect, { signal });
    return () => controller.abort();
  }, [path, isVisible, connectionCount]);
  return { error, reconnect };
}

/** A value that lives outside any component. `useValue` renders its caller again whenever the value changes. */
export function createObservable(value) {
  const listeners = new Set();
  return {
    getValue: () => value,
    setValue(newValue) {
      value = newValue;
      for (const listener of listeners) listener(newValue);
    },
    useValue() {
      const [, listener] = useState(value);
      useLayoutEffect(() => {
        listeners.add(listener);
        listener(value);
        return () => listeners.delete(listener);
      }, []);
      return value;
    },
  };
}
