// The panel's table of ranks, with a short history beside each figure.

const HISTORY = 40; // readings, one a second

function bytes(count) {
  return count < 2 ** 30 ? `${Math.round(count / 2 ** 20)} MiB` : `${(count / 2 ** 30).toFixed(1)} GiB`;
}

// In the order of readings.py. `top` is the least that the height of a history stands for.
const FIGURES = [
  { title: "CPU", text: (all) => `${all[0]}%`, top: () => 100 },
  { title: "Memory", text: (all) => bytes(all[1]), top: (all) => 1.5 * all[1] },
  { title: "GPU use", text: (all) => `${all[2]}%`, top: () => 100, gpu: true },
  { title: "GPU memory", text: (all) => `${bytes(all[3])} of ${bytes(all[4])}`, top: (all) => all[4], gpu: true },
];

/** Adds a reading to the histories, which the browser keeps so that each is sent only once. */
function remember(store, { figures }) {
  if (!figures || figures.at === store.rememberedAt) return;
  store.rememberedAt = figures.at;
  const before = store.histories ?? new Map();
  store.histories = new Map();
  store.state.ranks.forEach(({ rank }, place) => {
    const key = `${rank} ${store.state.placements[place].pid}`;
    store.histories.set(key, [...(before.get(key) ?? []), figures.ranks[rank]].slice(-HISTORY));
  });
}

function figureCell(figure, index) {
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  const [area, line] = [0, 1].map(() => svg.appendChild(document.createElementNS(svg.namespaceURI, "polyline")));
  svg.setAttribute("viewBox", `0 0 ${HISTORY - 1} 14`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("aria-hidden", "true");
  const value = el("span");

  function draw(history) {
    const now = history.at(-1);
    const known = now?.[index] != null;
    setText(value, known ? figure.text(now) : "–");
    const values = history.map((reading) => reading?.[index]);
    const top = Math.max(known ? figure.top(now) : 1, ...values.map((each) => each ?? 0));
    const points = values.flatMap((each, at) =>
      each == null ? [] : [[HISTORY - values.length + at, (13 - (12 * each) / top).toFixed(1)]]);
    line.setAttribute("points", points.join(" "));
    area.setAttribute("points", points.length ? `${points[0][0]},14 ${points.join(" ")} ${points.at(-1)[0]},14` : "");
  }

  return { node: el("td.usage", {}, el("div", {}, svg, value)), draw };
}

function tableView(store) {
  const table = el("table.table", { "aria-label": "Ranks" });
  const node = el(".scroll", { tabindex: 0 }, table);
  let rows = [];

  function draw() {
    const { ranks, placements, figures } = store.state;
    const onGpus = placements.some(({ device }) => device && device !== "cpu");
    const shown = FIGURES.filter(({ gpu }) => onGpus || !gpu);
    fill(table, [ranks.map(({ rank, host }) => [rank, host]), placements], () => {
      rows = ranks.map(({ rank, host }, place) => {
        const { pid, device, gpu, cpus } = placements[place];
        const [state, cells] = [el("td.told"), shown.map(figureCell)];
        const row = el("tr", {},
          el("th", { scope: "row" }, String(rank)),
          el("td.clipped", { title: `${host}, process ${pid}` }, host),
          el("td.clipped", { title: gpu ?? undefined }, onGpus ? [device, gpu].filter(Boolean).join(" ") : "none"),
          el("td.clipped", { title: cpus }, cpus),
          state,
          ...cells.map((cell) => cell.node));
        return { row, state, cells, key: `${rank} ${pid}` };
      });
      const titles = ["Rank", "Host", "GPU", "Cores", "State"].map((title) => el("th", { scope: "col" }, title));
      titles.push(...shown.map(({ title }) => el("th.usage", { scope: "col" }, title)));
      return [el("thead", {}, el("tr", {}, ...titles)), el("tbody", {}, ...rows.map(({ row }) => row))];
    });
    rows.forEach(({ state, cells, key }, place) => {
      const told = ranks[place].state;
      fill(state, told, () => [stateMark(told), " ", told]);
      for (const cell of cells) cell.draw((figures && store.histories?.get(key)) || []);
    });
  }

  return { node, draw };
}
