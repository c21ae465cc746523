// The list of images: its order, navigation and uploads. Only the rows in view are in the DOM.

import { describeError, fetchJson, makeUrl, restartPoll, sleep } from "./client.js";
import { $, createElement, formatCount, renderRows, setText, showError, showNotice } from "./dom.js";
import { addStateListener, getView, isPositive, state, updateState } from "./state.js";
import { setImage } from "./viewport.js";

const ROW_HEIGHT = 56;
const MIN_REFRESH_MILLISECONDS = 300;
const REFRESH_IDLE_RATIO = 10; // Limits the server time that a long list takes from the search.
const scroller = $("image-scroller");

/** The status to show for an image: its key in the style sheet, and its text. */
export function describeStatus({ status, box_count: boxCount, proposal_count: proposalCount }) {
  if (status === "reviewed") return ["reviewed", `Reviewed · ${boxCount}`];
  if (status === "failed") return ["failed", "Failed"];
  if (status === "pending" || !state.server?.search.has_classes) return ["pending", "Not searched"];
  if (proposalCount) return ["detected", `${proposalCount} detected`];
  return ["empty", boxCount ? formatCount(boxCount, "box", "boxes") : "No detections"];
}

/** The current image's entry of `state.images`, with the edits that the list does not reflect yet. */
export function getCurrentImageState() {
  const { image, isReviewed, annotations, proposals } = getView();
  const status = state.imageError ? "failed" : isReviewed ? "reviewed" : image?.status;
  return status && { status, box_count: annotations.filter(isPositive).length, proposal_count: proposals.length };
}

export async function openImage(name) {
  if (name === state.imageName && !state.imageError) return;
  history.replaceState(null, "", `#${encodeURIComponent(name)}`);
  const cleared = { imageSize: null, imageError: null, selectedId: null, keypointIndex: null, cursor: null };
  updateState({ ...cleared, imageName: name, isEditingKeypointNames: false });
  setImage(null);
  restartPoll();
  scrollToCurrentImage();
  const element = Object.assign(new Image(), { src: makeUrl("picture", { image: name }) });
  try {
    const [imageSize] = await Promise.all([
      fetchJson("size", { image: name }),
      element.decode().catch(() => fetchJson("picture", { image: name })), // For the server's error message.
    ]);
    if (name !== state.imageName) return;
    state.imageSize = imageSize;
    setImage(element);
    updateState();
  } catch (error) {
    if (name === state.imageName) updateState({ imageError: describeError(error) });
  }
}

const findCurrentIndex = () => state.images.findIndex(({ name }) => name === state.imageName);

export function showAdjacentImage(step) {
  const image = state.images[findCurrentIndex() + step];
  if (image) openImage(image.name);
}

export function showNextUnreviewedImage() {
  const current = state.images[findCurrentIndex()];
  if (current) Object.assign(current, getCurrentImageState(), { review_revision: current.review_revision ?? Number.MAX_SAFE_INTEGER });
  sortImages();
  const start = $("image-order").value === "name" ? findCurrentIndex() : 0;
  const candidates = [...state.images.slice(start), ...state.images.slice(0, start)];
  const next = candidates.find(({ status }) => status !== "reviewed" && status !== "failed");
  if (next) openImage(next.name);
  else showNotice("Every readable image is reviewed. Export the dataset with X.");
}

/** In the order of uncertainty, reviewed images come first as they were reviewed, so that P returns to the last one. */
function sortImages() {
  const getRank = ({ status }) => ({ reviewed: 0, failed: 2 })[status] ?? 1;
  const compareByName = (a, b) => a.name_index - b.name_index;
  const compareByUncertainty = (a, b) =>
    getRank(a) - getRank(b) || a.review_revision - b.review_revision || b.uncertainty - a.uncertainty || compareByName(a, b);
  updateState({ images: state.images.toSorted($("image-order").value === "name" ? compareByName : compareByUncertainty) });
}

/** Update the statuses. The order is kept, so that rows do not move under the pointer. */
async function refreshImages(rescan) {
  const images = (await fetchJson("image-states", { rescan })).map((image, index) => ({ ...image, name_index: index }));
  const indices = new Map(state.images.map(({ name }, index) => [name, index]));
  const getIndex = ({ name }) => indices.get(name) ?? indices.size;
  // A review that the server has yet to apply must not make its image the next one again.
  const operations = state.pendingRequests.flatMap(({ body }) => body?.operations ?? []);
  const reviewed = new Set(operations.filter((each) => each.is_reviewed).map(({ image }) => image));
  for (const image of images) if (reviewed.has(image.name)) image.status = "reviewed";
  updateState({ images: images.toSorted((a, b) => getIndex(a) - getIndex(b)) });
  if (!indices.size) sortImages();
}

export async function pollImages() {
  const requestedName = new URLSearchParams(`name=${location.hash.slice(1)}`).get("name");
  let [revision, needsRescan] = [null, true];
  while (true) {
    const start = performance.now();
    try {
      if (needsRescan || revision !== state.server.search_revision) {
        revision = state.server.search_revision;
        await refreshImages(needsRescan);
        const first = state.images.find(({ name }) => name === requestedName) ?? state.images.find(({ status }) => status !== "reviewed");
        const name = state.imageName ?? (first ?? state.images[0])?.name;
        if (name && (!state.imageName || needsRescan)) openImage(name);
        needsRescan = false;
      }
    } catch {
      needsRescan = true; // `pollState` reports the outage.
    }
    needsRescan ||= state.isOffline;
    await sleep(Math.max(MIN_REFRESH_MILLISECONDS, Math.min(REFRESH_IDLE_RATIO * (performance.now() - start), 5000)));
  }
}

export async function uploadFiles(files) {
  const [names, errors] = [[], []];
  for (const [index, file] of files.entries()) {
    showNotice(`Uploading ${index + 1} of ${files.length}…`);
    try {
      names.push(await fetchJson("images", { name: file.name }, { method: "POST", body: file }));
    } catch (error) {
      errors.push(error.message.includes(file.name) ? error.message : `${file.name}: ${describeError(error)}`);
    }
  }
  if (errors.length) showError(errors.slice(0, 10).join("\n"));
  showNotice(`Added ${formatCount(names.length, "image")} of ${files.length}.`);
  if (!names.length) return;
  await refreshImages(false);
  openImage(names[0]);
}

function scrollToCurrentImage() {
  const top = findCurrentIndex() * ROW_HEIGHT;
  scroller.scrollTop = Math.min(Math.max(scroller.scrollTop, top + 2 * ROW_HEIGHT - scroller.clientHeight), top);
}

function createRow(name) {
  const click = () => {
    $("toggle-images").ariaExpanded = false;
    openImage(name);
  };
  const src = makeUrl("picture", { image: name, side: 112 });
  return createElement(
    "button",
    { click, title: name, "data-key": name },
    createElement("img", { src, alt: "", fetchpriority: "low" }),
    createElement("span", { class: "name" }, name),
    createElement("span", { class: "badge" }),
  );
}

function renderImages() {
  const { image_count: imageCount = 0, unreviewed_count: unreviewedCount = 0 } = state.server?.search ?? {};
  setText($("review-count"), `${(imageCount - unreviewedCount).toLocaleString("en")} of ${imageCount.toLocaleString("en")} reviewed`);
  $("images").style.height = `${state.images.length * ROW_HEIGHT}px`;
  const start = Math.max(Math.floor(scroller.scrollTop / ROW_HEIGHT) - 1, 0);
  const images = scroller.clientHeight ? state.images.slice(start, start + Math.ceil(scroller.clientHeight / ROW_HEIGHT) + 2) : [];
  renderRows($("images"), images.map(({ name }) => name), createRow);
  images.forEach((image, index) => {
    const [row, isCurrent] = [$("images").children[index], image.name === state.imageName];
    const [status, text] = describeStatus((isCurrent && getCurrentImageState()) || image);
    row.style.top = `${(start + index) * ROW_HEIGHT}px`;
    row.ariaCurrent = isCurrent;
    row.lastChild.dataset.status = status;
    setText(row.lastChild, text);
  });
}

addStateListener(renderImages);
scroller.addEventListener("scroll", renderImages);
new ResizeObserver(renderImages).observe(scroller);
$("image-order").value = localStorage.getItem("image-order") ?? "uncertainty";
$("image-order").addEventListener("change", ({ target }) => {
  localStorage.setItem("image-order", target.value);
  sortImages();
  scrollToCurrentImage();
  target.blur();
});
