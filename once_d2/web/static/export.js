// The export dialog.

import { describeError, flushRequests, sendRequest } from "./client.js";
import { $, createElement, formatCount, setText, showError } from "./dom.js";
import { addStateListener, state } from "./state.js";

const form = $("export-form");
const REVOKE_MILLISECONDS = 60_000;
let isDownloading = false;

const getReviewedCount = () => state.server.search.image_count - state.server.search.unreviewed_count;

export function openExport() {
  form.include_unreviewed.checked = getReviewedCount() === 0;
  $("export-dialog").showModal();
  renderSummary();
}

function renderSummary() {
  if (!$("export-dialog").open) return;
  const { unreviewed_count: unreviewedCount, searched_count: searchedCount } = state.server.search;
  const isIncluded = form.include_unreviewed.checked;
  const progress = isIncluded && searchedCount < unreviewedCount ? ` Searched ${searchedCount} of ${unreviewedCount}.` : "";
  const summary = `${formatCount(getReviewedCount(), "reviewed image")}; ${unreviewedCount} unreviewed ${isIncluded ? "included" : "left out"}.`;
  setText($("export-summary"), isDownloading ? `Preparing the download…${progress}` : summary);
  $("download-dataset").disabled = $("download-classes").disabled = isDownloading;
}

async function downloadFile(fileName, route, parameters) {
  isDownloading = true;
  renderSummary();
  try {
    await flushRequests();
    const response = await sendRequest(route, parameters);
    const href = URL.createObjectURL(await response.blob());
    createElement("a", { href, download: fileName }).click();
    setTimeout(() => URL.revokeObjectURL(href), REVOKE_MILLISECONDS);
    const skippedCount = Number(response.headers.get("X-Skipped-Images"));
    if (skippedCount) showError(`${formatCount(skippedCount, "image")} left out. skipped.log in the archive gives the causes.`);
  } catch (error) {
    showError(describeError(error));
  }
  isDownloading = false;
  $("export-dialog").close();
}

form.addEventListener("change", renderSummary);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  downloadFile(`dataset-${form.format.value}.zip`, "dataset", Object.fromEntries(new FormData(form)));
});
$("download-classes").addEventListener("click", () => downloadFile("classes.safetensors", "class-file"));
addStateListener(renderSummary);
