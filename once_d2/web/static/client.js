// The connection to the server: a queue that delivers each edit exactly once, and a long poll for the state.

import { showError } from "./dom.js";
import { state, updateState } from "./state.js";

const RETRY_MILLISECONDS = 500;
const callbacks = new Map(); // By request id.
let pollController = new AbortController();
let sendingPromise = null;

class ResponseError extends Error {}

export const createId = () => crypto.getRandomValues(new Uint8Array(16)).reduce((id, byte) => id + byte.toString(16).padStart(2, "0"), "");
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export function makeUrl(route, parameters = {}) {
  return `api/${route}?${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null))}`;
}

/** Throws a ResponseError with the server's message for an error status. */
export async function sendRequest(route, parameters, options) {
  const response = await fetch(makeUrl(route, parameters), options);
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new ResponseError(body.detail ?? `The server returned status ${response.status}.`);
}

export const fetchJson = async (...args) => (await sendRequest(...args)).json();
export const describeError = (error) => (error instanceof TypeError ? "The server is not responding." : error.message);

/** Resolves to the response, or to null if the server rejects the request. It is retried while the server is down. */
export function enqueueRequest(route, body) {
  const { promise, resolve } = Promise.withResolvers();
  const request = { id: createId(), route, body };
  callbacks.set(request.id, resolve);
  setPendingRequests([...state.pendingRequests, request]);
  flushRequests();
  return promise;
}

export const submitEdit = (description, operations, image = state.imageName) =>
  enqueueRequest("edits", { description, image, operations });

/** Resolves when the server has answered every queued request. */
export function flushRequests() {
  return (sendingPromise ??= sendPendingRequests().finally(() => (sendingPromise = null)));
}

async function sendPendingRequests() {
  let request;
  while ((request = state.pendingRequests.find(({ revision }) => revision === undefined))) {
    let response = null;
    try {
      const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(request.body) };
      response = await fetchJson(request.route, { request_id: request.id }, options);
    } catch (error) {
      if (!(error instanceof ResponseError)) {
        updateState({ isOffline: true });
        await sleep(RETRY_MILLISECONDS);
        continue;
      }
      showError(`Not saved: ${error.message}`);
    }
    request.revision = response?.revision ?? -1;
    setPendingRequests(state.pendingRequests);
    callbacks.get(request.id)?.(response);
    callbacks.delete(request.id);
  }
}

/** Drops the requests that `state.server` reflects. The others are stored, so that they survive a reload. */
function setPendingRequests(requests) {
  updateState({ pendingRequests: requests.filter(({ revision }) => !(revision <= state.server.revision)) });
  const unsent = requests.filter(({ revision }) => revision === undefined);
  try {
    sessionStorage.setItem(state.server.store_path, JSON.stringify(unsent));
  } catch {
    // Over the quota. The requests are still sent, and leaving the page asks for confirmation.
  }
}

/** Abandon the waiting request, so that the next one is for the current image. */
export const restartPoll = () => pollController.abort();

export async function pollState() {
  let after = null;
  while (true) {
    pollController = new AbortController();
    const image = state.imageError ? null : state.imageName;
    let server;
    try {
      // Only the focused tab keeps its image first in the search order.
      const parameters = { image, after, is_current: after === null || document.hasFocus() };
      server = await fetchJson("state", parameters, { signal: pollController.signal });
    } catch (error) {
      after = null;
      if (error.name === "AbortError") continue;
      const isImageError = error instanceof ResponseError && image !== null && image === state.imageName;
      updateState(isImageError ? { imageError: error.message } : { isOffline: true });
      await sleep(RETRY_MILLISECONDS);
      continue;
    }
    if (state.server && state.server.store_path !== server.store_path) return location.reload();
    const requests = state.server ? state.pendingRequests : JSON.parse(sessionStorage.getItem(server.store_path) ?? "[]");
    Object.assign(state, { server, isOffline: false });
    setPendingRequests(requests);
    flushRequests();
    after = image === (state.imageError ? null : state.imageName) ? server.search_revision : null;
  }
}
