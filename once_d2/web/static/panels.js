// Rendering the header, the action bar and the side panel from the state.

import { makeUrl } from "./client.js";
import { applyLabel, decideItem, deleteItem, getLabelTargets, removeClass, selectItem } from "./commands.js";
import { $, createElement, formatCount, renderRows, setText } from "./dom.js";
import { describeStatus, getCurrentImageState } from "./images.js";
import { addStateListener, DRAFT_COLOR, getView, isProposal, state, updateState } from "./state.js";
import { heatmapNode } from "./viewport.js";

let renderedClassName = null;
let heatmapUrl = null;

function describeSearch({ search }) {
  const { activity, searched_count: searchedCount, unreviewed_count: totalCount } = search;
  if (state.isOffline) return "The server is not responding. Retrying…";
  if (search.error) return search.error;
  if (search.is_learning) return activity?.pass_count > 1 ? `Learning… view ${activity.pass_count}` : "Learning…";
  if (!search.has_classes || !totalCount) return "";
  const progress = `${searchedCount.toLocaleString("en")} of ${formatCount(totalCount, "image")}`;
  if (searchedCount === totalCount) return `Searched ${formatCount(totalCount, "image")}`;
  if (search.is_paused) return `Search stopped at ${progress}`;
  return `Searching… ${progress}${activity?.pass_count > 1 ? ` · tile ${activity.pass_count} of ${activity.image}` : ""}`;
}

function renderHeader() {
  const { search, undo, redo, store_path: storePath } = state.server;
  const isSearching = search.has_classes && search.searched_count < search.unreviewed_count;
  const unsavedCount = state.pendingRequests.filter(({ revision }) => revision === undefined).length;
  setText($("search-status"), describeSearch(state.server));
  $("search-status").title = $("search-status").textContent;
  $("search-progress").hidden = !isSearching && !search.is_learning;
  if (search.is_learning || (!search.searched_count && !search.is_paused)) $("search-progress").removeAttribute("value");
  else $("search-progress").value = search.searched_count / Math.max(search.unreviewed_count, 1);
  $("toggle-search").hidden = !isSearching && !search.is_paused;
  setText($("toggle-search"), search.is_paused ? "Resume" : "Stop");
  Object.assign($("undo"), { disabled: !undo && !state.pendingRequests.length, title: `Undo (Z) ${undo?.description ?? ""}` });
  Object.assign($("redo"), { disabled: !redo && !state.pendingRequests.length, title: `Redo (Y) ${redo?.description ?? ""}` });
  $("save-status").dataset.offline = state.isOffline && unsavedCount > 0;
  setText($("save-status"), unsavedCount ? `${formatCount(unsavedCount, "edit")} not yet saved to` : "Saved to");
  setText($("store-path"), storePath);
}

function getHint(view) {
  const keypointName = view.getClass(view.selected?.class_name)?.keypoint_names[state.keypointIndex];
  if (!state.imageSize) return "";
  if (state.isEditingKeypointNames) return "Name the landmarks in order, separated by commas.";
  if (keypointName) return `Click on ${keypointName}. Hold Shift if it is occluded.`;
  if (state.cursor) return "The arrows move the cursor (Shift: by one pixel). Space marks a corner.";
  if (view.drafts.length) return `Type the class of ${formatCount(view.drafts.length, "new box", "new boxes")} and press Enter, or draw more of it.`;
  if (view.selected) return isProposal(view.selected) ? "Accept (A) or reject (R) it. Moving, resizing or relabeling also accepts it." : "Drag the box or its handles. Delete removes it.";
  if (view.proposals.length) return "Dashed boxes are detections. Correct the wrong ones, draw the missing ones, then accept all.";
  return "Drag to draw a box around an object.";
}

function describeEmptyProposals({ image, isReviewed }) {
  const { has_classes: hasClasses, is_learning: isLearning, is_paused: isPaused } = state.server.search;
  if (state.imageError ?? image?.error) return `Failed: ${state.imageError ?? image.error}`;
  if (isReviewed) return "This image is reviewed.";
  if (!image || (!hasClasses && !isLearning)) return "They appear once a class has an example.";
  if (image.is_up_to_date && !isLearning) return "None above the threshold.";
  return isPaused ? "The search is stopped." : "Searching…";
}

function renderImageControls(view) {
  const imageState = getCurrentImageState();
  const { has_classes: hasClasses, is_learning: isLearning, is_paused: isPaused } = state.server.search;
  const isBusy = isLearning || state.pendingRequests.length > 0 || (hasClasses && !isPaused && !view.image?.is_up_to_date);
  let [status, text] = imageState ? describeStatus(imageState) : ["", ""];
  if (isBusy && hasClasses && status && status !== "reviewed" && status !== "failed") [status, text] = ["pending", "Searching…"];
  $("image-status").dataset.status = status;
  setText($("image-status"), text);
  setText($("image-name"), state.imageName ?? "");
  setText($("placeholder"), state.imageError ?? (state.server.search.image_count ? "" : "Drop images here, or add them with +."));
  setText($("hint"), getHint(view));
  $("pan-tool").ariaPressed = $("stage").dataset.pan = state.isPanToolActive;

  const isPlacing = state.keypointIndex !== null;
  $("label-form").hidden = isPlacing || state.isEditingKeypointNames;
  $("keypoint-form").hidden = !state.isEditingKeypointNames;
  $("placement-actions").hidden = !isPlacing;
  $("apply-label").classList.toggle("primary", view.drafts.length > 0);
  $("finish").classList.toggle("primary", !view.drafts.length);
  $("apply-label").disabled = !getLabelTargets().length;
  $("edit-keypoints").disabled = !view.selected && !view.annotations.length;
  $("finish").disabled = $("reject-rest").disabled = !state.imageSize;
  $("reject-rest").hidden = view.isReviewed;
  $("reopen").hidden = !view.isReviewed;
  const acceptText = view.proposals.length ? `Accept ${view.proposals.length} and next` : "Done, next";
  setText($("finish").firstChild, view.isReviewed ? "Next unreviewed" : acceptText);
  const className = view.activeClass?.name ?? "";
  if (className !== renderedClassName && document.activeElement !== $("class-name")) $("class-name").value = renderedClassName = className;
}

/** The second click of a double click is ignored, because another row may have moved under the pointer. */
function createIconButton(label, symbol, run, extraClass = "") {
  const click = ({ detail }) => detail < 2 && run();
  return createElement("button", { class: `icon ${extraClass}`, "aria-label": label, title: label, click }, symbol);
}

function createEntry({ key, name, color, detail, title = name }, click) {
  return createElement(
    "button",
    { class: "entry", "data-key": key, title, click },
    createElement("span", { class: "swatch", style: { "--color": color } }),
    createElement("span", { class: "name" }, name),
    createElement("span", { class: "muted" }, detail),
  );
}

function createClassRow(row) {
  const selectClass = () => (getView().drafts.length ? applyLabel(row.name) : updateState({ activeClassName: row.name, selectedId: null }));
  return createElement(
    "li",
    { "aria-current": row.isActive },
    createEntry(row, selectClass),
    createIconButton(`Remove ${row.name}`, "✕", () => removeClass(row.name)),
    row.error && createElement("p", {}, row.error),
  );
}

function renderClasses({ classes, activeClass }) {
  const rows = classes.map((each) => {
    const fileCount = each.enrolled_count > each.positive_count && !state.server.search.is_learning && each.enrolled_count;
    const detail = fileCount ? formatCount(fileCount, "example") : formatCount(each.positive_count, "box", "boxes");
    const title = `${each.name}: ${formatCount(each.negative_count, "negative")}, threshold ${each.threshold}`;
    return { key: each.name, name: each.name, color: each.color, detail, title, error: each.error, isActive: each === activeClass };
  });
  renderRows($("classes"), rows, createClassRow);
  renderRows($("class-names"), classes.map(({ name }) => name), (value) => createElement("option", { value }));
  $("class-settings").hidden = $("open-grid").disabled = !activeClass;
  if (!activeClass) return;
  setText($("threshold-label"), `Threshold of ${activeClass.name}`);
  setText($("threshold-value"), activeClass.threshold.toFixed(2));
  $("threshold").value = activeClass.threshold;
  $("automatic-threshold").ariaPressed = activeClass.isThresholdAutomatic;
  $("heatmap").ariaPressed = state.isHeatmapVisible;
  if (!state.pendingRequests.length) $("multi-label").checked = state.server.is_multi_label;
}

function createItemRow(row) {
  const getItem = () => getView().items.find(({ id }) => id === row.key);
  const isProposed = row.status === "proposed";
  return createElement(
    "li",
    { "aria-current": row.isSelected, "data-status": row.status },
    createEntry(row, () => selectItem(getItem())),
    isProposed && createIconButton("Accept", "✓", () => decideItem(getItem(), "accepted"), "accept"),
    createIconButton(isProposed ? "Reject" : "Delete", "✕", () => deleteItem(getItem())),
  );
}

function renderItems(view) {
  const describeItem = (item) => ({
    key: item.id,
    name: item.class_name ?? "No class yet",
    color: view.getClass(item.class_name)?.color ?? DRAFT_COLOR,
    status: item.status ?? "proposed",
    detail: item.status ?? item.score.toFixed(2),
    isSelected: item === view.selected,
  });
  renderRows($("annotations"), view.annotations.map(describeItem), createItemRow);
  renderRows($("proposals"), view.proposals.map(describeItem), createItemRow);
  $("proposals").dataset.empty = describeEmptyProposals(view);
}

function renderHeatmap({ activeClass }) {
  const isVisible = state.isHeatmapVisible && state.imageSize && activeClass?.enrolled_count;
  if (isVisible && state.server.search.is_learning) return;
  const url = isVisible ? makeUrl("heatmap", { image: state.imageName, name: activeClass.name, revision: state.server.revision }) : null;
  if (url === heatmapUrl) return;
  heatmapUrl = url;
  heatmapNode.image(null);
  if (url) Object.assign(new Image(), { src: url, onload: ({ target }) => url === heatmapUrl && heatmapNode.image(target) });
}

addStateListener(() => {
  if (!state.server) return;
  renderHeader();
  for (const render of [renderImageControls, renderClasses, renderItems, renderHeatmap]) render(getView());
});
