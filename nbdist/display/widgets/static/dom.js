// Building blocks. The scripts are joined into one module, so they share these names.

/** An element. Strings among the children become text, never markup. */
function el(spec, attributes = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes.map((name) => `nbdist-${name}`));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== undefined) node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

const button = (text, onclick, more = {}) => el("button.button", { type: "button", onclick, ...more }, text);

function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Rebuilds a node only when `key` changes, so that focus and selection survive updates. */
function fill(node, key, build) {
  const signature = JSON.stringify(key);
  if (node.nbdistKey === signature) return;
  node.nbdistKey = signature;
  node.replaceChildren(...build());
}

/** Gives a node these children, moving as few as it can. */
function setChildren(node, children) {
  const wanted = new Set(children);
  for (const child of [...node.children]) if (!wanted.has(child)) child.remove();
  let next = node.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else node.insertBefore(child, next);
  }
}

/** Makes the buttons in a node one stop for Tab, with arrow keys between them. */
function arrowKeys(node, onMove = () => {}) {
  const buttons = () => [...node.querySelectorAll("button")];
  node.addEventListener("focusin", ({ target }) => {
    for (const button of buttons()) button.tabIndex = button === target ? 0 : -1;
  });
  node.addEventListener("keydown", (event) => {
    const all = buttons();
    const at = all.indexOf(event.target);
    const [before, after] = [at + all.length - 1, at + 1];
    const moves = { ArrowLeft: before, ArrowUp: before, ArrowRight: after, ArrowDown: after };
    const to = { ...moves, Home: 0, End: all.length - 1 }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    event.stopPropagation();
    all[to % all.length].focus();
    onMove(all[to % all.length]);
  });
}

function duration(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  const two = (number) => String(number).padStart(2, "0");
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${two(whole % 60)} s`;
  return `${Math.floor(whole / 3600)} h ${two(Math.floor(whole / 60) % 60)} min`;
}

function formatRanges(numbers) {
  const runs = [];
  for (const number of numbers) {
    if (runs.at(-1)?.[1] === number - 1) runs.at(-1)[1] = number;
    else runs.push([number, number]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}-${last}`)).join(",");
}

function rangesInclude(ranges, number) {
  return ranges.split(",").some((run) => {
    const [first, last = first] = run.split("-").map(Number);
    return first <= number && number <= last;
  });
}

const nameRanks = (ranges) => `${/[,-]/.test(ranges) ? "ranks" : "rank"} ${ranges}`;

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(keyOf(item))) groups.set(keyOf(item), []);
    groups.get(keyOf(item)).push(item);
  }
  return groups;
}

/** Each kind of state has a shape of its own, as well as a colour. */
function kindOf(state) {
  if (/^(done|idle|running)$/.test(state)) return state;
  if (state === "released") return "idle";
  if (/^(failed|died|dead|interrupted|killed)/.test(state)) return "failed";
  return /^(waiting|debugging|input)/.test(state) ? "waiting" : "running";
}

function stateMark(state) {
  const mark = el("span.mark", { "aria-hidden": "true" });
  mark.dataset.kind = kindOf(state);
  return mark;
}

const COLOUR_CODE = /\x1b\[([0-9;?]*)m/g;
const COLOUR_NAMES = ["black", "red", "green", "yellow", "blue", "magenta", "cyan", "white"];

function terminalColour(index) {
  if (index < 16) return `var(--nbdist-${COLOUR_NAMES[index % 8]})`;
  if (index >= 232) return `rgb(${Array(3).fill(8 + 10 * (index - 232))})`;
  const levels = [36, 6, 1].map((step) => Math.floor((index - 16) / step) % 6);
  return `rgb(${levels.map((level) => level && 55 + 40 * level)})`;
}

function applyCodes(style, codes) {
  while (codes.length) {
    const code = codes.shift();
    const side = code < 40 || (code >= 90 && code < 100) ? "color" : "backgroundColor";
    if (code === 0) style = {};
    else if (code === 1 || code === 22) style.fontWeight = code === 1 ? "bold" : "";
    else if (code === 3 || code === 23) style.fontStyle = code === 3 ? "italic" : "";
    else if (code === 4 || code === 24) style.textDecoration = code === 4 ? "underline" : "";
    else if (code === 39 || code === 49) style[side] = "";
    else if (code === 38 || code === 48)
      style[side] = codes.shift() === 5 ? terminalColour(codes.shift()) : `rgb(${codes.splice(0, 3)})`;
    else if ((code >= 30 && code < 48) || (code >= 90 && code < 108))
      style[side] = terminalColour(code % 10);
  }
  return style;
}

/** Text with ANSI colours, as nodes. What matches `query` is marked. */
function coloured(text, query) {
  let style = {};
  return text.split(COLOUR_CODE).flatMap((piece, index) => {
    if (index % 2) style = applyCodes(style, piece.split(";").map(Number));
    if (index % 2 || !piece) return [];
    const pattern = new RegExp(`(${query.replace(/[^\w\s]/g, "\\$&")})`, "i");
    const parts = query ? piece.split(pattern) : [piece];
    const span = el("span", {}, ...parts.map((part, at) => (at % 2 ? el("mark", {}, part) : part)));
    Object.assign(span.style, style);
    return [span];
  });
}
