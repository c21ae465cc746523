// The grid of crops: one class's detections for bulk decisions, or its examples and negatives.

import { describeError, fetchJson, flushRequests, makeUrl, submitEdit } from "./client.js";
import { makeOperation, setThreshold } from "./commands.js";
import { $, createElement, formatCount, renderRows, setText, showError } from "./dom.js";
import { openImage } from "./images.js";
import { getView, isProposal, updateState } from "./state.js";

const PAGE_SIZE = 60;
const BOX_PERCENT = 100 / 1.3; // Of a crop's side, given the margin of /api/crop.

const dialog = $("grid-dialog");
const selectedIds = new Set();
let items = []; // They change only on the user's request, so that a running search never moves a crop under the pointer.
let totalCount = 0;
let anchorId = null;
let loadCount = 0;

const isShowingProposals = () => $("grid-content").value === "proposals";
const getSelectedItems = () => items.filter(({ id }) => selectedIds.has(id));

export function openGrid(content) {
  const { classes, activeClass } = getView();
  if (!activeClass) return;
  $("grid-class").replaceChildren(...classes.map(({ name }) => new Option(name, name)));
  $("grid-class").value = activeClass.name;
  $("grid-content").value = content;
  dialog.showModal();
  reloadItems().then(() => $("grid").firstChild?.focus());
}

function reloadItems() {
  [items, totalCount] = [[], 0];
  selectedIds.clear();
  renderGrid();
  return loadPage();
}

async function loadPage() {
  const loadIndex = ++loadCount;
  await flushRequests();
  const parameters = { class_name: $("grid-class").value, offset: items.length, limit: PAGE_SIZE };
  try {
    const page = await (isShowingProposals()
      ? fetchJson("proposals", parameters)
      : fetchJson("annotations", { ...parameters, is_positive: $("grid-content").value === "positives" }));
    if (loadIndex !== loadCount) return;
    items = [...new Map([...items, ...page.items].map((item) => [item.id, item])).values()];
    totalCount = page.total;
    renderGrid();
  } catch (error) {
    showError(describeError(error));
  }
}

function toggleItem(id, isRange) {
  const [start, end] = [anchorId, id].map((each) => items.findIndex((item) => item.id === each)).toSorted((a, b) => a - b);
  if (isRange && start >= 0) for (const item of items.slice(start, end + 1)) selectedIds.add(item.id);
  else if (!selectedIds.delete(id)) selectedIds.add(id);
  anchorId = id;
  renderGrid();
}

/** `decision` is "accepted", or "rejected", which for an annotation deletes it. */
function decideSelection(decision) {
  const [selected, name] = [getSelectedItems(), $("grid-class").value];
  if (!selected.length || (decision === "accepted" && !isShowingProposals())) return;
  const verb = !isShowingProposals() ? "Delete" : decision === "accepted" ? "Accept" : "Reject";
  const operations = selected.map((item) => (isProposal(item) ? makeOperation(item, { status: decision }) : { type: "delete_box", id: item.id }));
  submitEdit(`${verb} ${formatCount(selected.length, "box", "boxes")} of ${name}`, operations, null);
  const index = items.indexOf(selected[0]);
  items = items.filter(({ id }) => !selectedIds.has(id));
  totalCount -= selected.length;
  selectedIds.clear();
  renderGrid();
  ($("grid").children[index] ?? $("grid").lastChild)?.focus();
}

function createCell(item) {
  const [x0, y0, x1, y1] = item.box;
  const toPercent = (side) => `${(BOX_PERCENT * side) / Math.max(x1 - x0, y1 - y0)}%`;
  const showInImage = () => {
    dialog.close();
    openImage(item.image);
    updateState({ selectedId: item.id });
  };
  return createElement(
    "button",
    { title: item.image, "data-key": item.id, click: ({ shiftKey }) => toggleItem(item.id, shiftKey), dblclick: showInImage },
    createElement(
      "span",
      { class: "crop" },
      createElement("img", { src: makeUrl("crop", { image: item.image, x0, y0, x1, y1 }), alt: item.image, loading: "lazy" }),
      createElement("i", { style: { width: toPercent(x1 - x0), height: toPercent(y1 - y0) } }),
    ),
    item.status ?? item.score.toFixed(2),
  );
}

function renderGrid() {
  const { color, threshold } = getView().getClass($("grid-class").value) ?? {};
  const isProposals = isShowingProposals();
  renderRows($("grid"), items, createCell);
  $("grid").style.setProperty("--color", color);
  items.forEach((item, index) => {
    $("grid").children[index].ariaPressed = selectedIds.has(item.id);
    $("grid").children[index].dataset.dimmed = isProposals ? item.score < threshold : !item.is_enrolled;
  });
  setText($("grid-title"), isProposals ? "Detections by score" : "Examples and negatives");
  setText($("grid-count"), `${selectedIds.size} of ${totalCount.toLocaleString("en")} selected`);
  setText($("grid-remove"), isProposals ? "Reject" : "Delete");
  const dimmedMeaning = isProposals ? "are below the threshold" : "are not among those that the class is enrolled from";
  setText($("grid-hint"), `Shift and click selects a range. A double click opens the image. Dimmed crops ${dimmedMeaning}.`);
  $("grid-accept").hidden = $("grid-threshold").hidden = !isProposals;
  $("grid-accept").disabled = $("grid-remove").disabled = $("grid-threshold").disabled = !selectedIds.size;
  $("grid-more").hidden = items.length >= totalCount;
}

function toggleAllItems() {
  if (selectedIds.size === items.length) selectedIds.clear();
  else for (const { id } of items) selectedIds.add(id);
  renderGrid();
}

$("grid-class").addEventListener("change", reloadItems);
$("grid-content").addEventListener("change", reloadItems);
$("grid-more").addEventListener("click", loadPage);
$("grid-select-all").addEventListener("click", toggleAllItems);
$("grid-accept").addEventListener("click", () => decideSelection("accepted"));
$("grid-remove").addEventListener("click", () => decideSelection("rejected"));
$("grid-threshold").addEventListener("click", () => {
  setThreshold($("grid-class").value, Math.floor(1000 * Math.min(...getSelectedItems().map(({ score }) => score))) / 1000);
  renderGrid();
});

dialog.addEventListener("keydown", (event) => {
  if (event.target.matches("select")) return;
  const cells = [...$("grid").children];
  const columnCount = cells.filter(({ offsetTop }) => offsetTop === cells[0].offsetTop).length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[event.key];
  if (step) cells[cells.indexOf(event.target) + step]?.focus();
  else if (event.ctrlKey || event.metaKey) return event.key === "a" && (event.preventDefault(), toggleAllItems());
  else if (event.key === "a") decideSelection("accepted");
  else if (["r", "Delete", "Backspace"].includes(event.key)) decideSelection("rejected");
  else return;
  event.preventDefault();
});
