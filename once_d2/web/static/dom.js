// DOM helpers. Text is always inserted as text nodes, never as HTML.

export const $ = (id) => document.getElementById(id);

const NOTICE_MILLISECONDS = 4000;
const renderedData = new WeakMap();
let noticeTimer;

/** A function in `attributes` is an event listener, and `style` maps CSS properties to values. */
export function createElement(tag, { style = {}, ...attributes } = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

/** Show one child for each of the JSON values `rows`. Unchanged rows keep their element, and so a click in progress. */
export function renderRows(container, rows, createRow) {
  const previous = renderedData.get(container) ?? new Map();
  const current = new Map();
  for (const row of rows) {
    const key = JSON.stringify(row);
    current.set(key, previous.get(key) ?? createRow(row));
  }
  const focusKey = container.contains(document.activeElement) && document.activeElement.dataset.key;
  for (const [key, element] of previous) if (!current.has(key)) element.remove();
  [...current.values()].forEach((element, index) => {
    if (container.children[index] !== element) container.insertBefore(element, container.children[index] ?? null);
  });
  renderedData.set(container, current);
  if (focusKey) container.querySelector(`[data-key="${CSS.escape(focusKey)}"]`)?.focus({ preventScroll: true });
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${count.toLocaleString("en")} ${count === 1 ? singular : plural}`;

function raiseMessages() {
  $("messages").hidePopover();
  $("messages").showPopover(); // The top layer's latest element is above any open dialog.
}

export function showError(message) {
  $("error").hidden = false;
  setText($("error").firstElementChild, message);
  raiseMessages();
}

export function showNotice(message) {
  $("notice").hidden = false;
  setText($("notice"), message);
  raiseMessages();
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => ($("notice").hidden = true), NOTICE_MILLISECONDS);
}
