// The entry point: connects the controls to their commands, and starts polling the server.

import { describeError, pollState, sendRequest, submitEdit } from "./client.js";
import { applyLabel, renameClass, selectItem, setThreshold, startKeypointPlacement } from "./commands.js";
import { $, showError } from "./dom.js";
import { pollImages, uploadFiles } from "./images.js";
import { commands } from "./keyboard.js";
import "./panels.js";
import { addStateListener, getView, state, updateState } from "./state.js";

const SINGLE_CLICK_COMMANDS = new Set(["finishImage", "finishWithoutProposals"]);

function addSubmitListener(formId, listener) {
  $(formId).addEventListener("submit", (event) => {
    event.preventDefault();
    listener();
  });
}

for (const button of document.querySelectorAll("[data-command]")) {
  const { command } = button.dataset;
  button.addEventListener("click", ({ detail }) => {
    if (state.server && !(detail > 1 && SINGLE_CLICK_COMMANDS.has(command))) commands[command]();
  });
}

addSubmitListener("label-form", () => applyLabel($("class-name").value) && selectItem(null));
addSubmitListener("keypoint-form", () => startKeypointPlacement($("keypoint-names").value));
addSubmitListener("rename-form", () => {
  $("rename-dialog").close();
  renameClass(getView().activeClass.name, $("new-name").value);
});

$("threshold").addEventListener("input", ({ target }) => updateState({ previewThreshold: target.valueAsNumber }));
$("threshold").addEventListener("change", ({ target }) => setThreshold(getView().activeClass.name, target.valueAsNumber));
$("multi-label").addEventListener("change", ({ target }) => {
  submitEdit("Change the labels for one object", [{ type: "set_multi_label", is_enabled: target.checked }], null);
});
$("toggle-search").addEventListener("click", () => {
  const parameters = { is_paused: !state.server.search.is_paused };
  sendRequest("search", parameters, { method: "POST" }).catch((error) => showError(describeError(error)));
});
$("toggle-images").addEventListener("click", ({ target }) => (target.ariaExpanded = target.ariaExpanded !== "true"));
$("dismiss-error").addEventListener("click", () => ($("error").hidden = true));

$("files").addEventListener("change", ({ target }) => {
  uploadFiles([...target.files]);
  target.value = "";
});
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  if (event.dataTransfer.files.length) uploadFiles([...event.dataTransfer.files]);
});
addEventListener("beforeunload", (event) => {
  if (state.pendingRequests.some(({ revision }) => revision === undefined)) event.preventDefault();
});

const { promise: connected, resolve } = Promise.withResolvers();
addStateListener(() => state.server && resolve());
pollState();
await connected;
pollImages();
