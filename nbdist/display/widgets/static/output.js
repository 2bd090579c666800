// The ranks' folded output, with a choice of rank and a search. It needs no kernel to do either.

const PAGE_ROWS = 300;
const MOST_WIDE_CHIPS = 16;

/** A button for each rank, by node. `timeOf(rank)` gives the words beside its number. */
function rankStrip(onChoose) {
  const node = el(".strip", { role: "toolbar", "aria-label": "Ranks" });
  const chips = new Map();
  arrowKeys(node);

  function chip(rank, first) {
    const parts = { mark: stateMark(""), state: el("span.state"), time: el("span.time") };
    const attributes = { type: "button", tabindex: first ? 0 : -1, onclick: () => onChoose(rank) };
    const number = el("b", {}, String(rank));
    const button = el("button.chip", attributes, parts.mark, number, parts.time, parts.state);
    chips.set(rank, { button, ...parts });
    return button;
  }

  function draw(ranks, chosen, timeOf) {
    node.classList.toggle("nbdist-compact", ranks.length > MOST_WIDE_CHIPS);
    fill(node, ranks.map(({ rank, host }) => [rank, host]), () =>
      [...groupBy(ranks, ({ host }) => host)].map(([host, own]) =>
        el(".node", { role: "group", "aria-label": host },
          el("span.host", { title: host }, host),
          el(".chips", {}, ...own.map((each) => chip(each.rank, each === ranks[0]))))));
    for (const each of ranks) {
      const { button, mark, state, time } = chips.get(each.rank);
      button.dataset.kind = mark.dataset.kind = kindOf(each.state);
      setText(state, each.state);
      setText(time, timeOf(each));
      button.title = [`rank ${each.rank}`, each.state, timeOf(each)].filter(Boolean).join(", ");
      button.setAttribute("aria-label", button.title);
      button.setAttribute("aria-pressed", each.rank === chosen);
    }
  }

  return { node, draw };
}

function outputView(store, timeOf = () => "") {
  let chosen = null;
  let most = PAGE_ROWS;
  let following = true;
  let drawn = {};
  let elements = new WeakMap();

  const strip = rankStrip((rank) => choose(rank === chosen ? null : rank));
  const all = button("All ranks", () => choose(null));
  const search = el("input.search", {
    type: "search",
    placeholder: "Search",
    "aria-label": "Search the output",
    oninput: () => {
      elements = new WeakMap();
      choose(chosen);
    },
  });
  const count = el("span.quiet", { role: "status" });
  const earlier = el("button.more", {
    type: "button",
    onclick: () => {
      most += 5 * PAGE_ROWS;
      following = false;
      draw();
    },
  });
  const list = el(".rows");
  const lines = el(".lines", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Output" }, earlier, list);
  const tools = el(".bar", {}, all, count, el("span.spring"), search);
  const node = el(".output", {}, strip.node, tools, lines);

  const follow = () => following && (lines.scrollTop = lines.scrollHeight);
  let scrolledTo = 0;
  lines.addEventListener("scroll", () => {
    const atEnd = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 8;
    if (atEnd || lines.scrollTop < scrolledTo) following = atEnd;
    scrolledTo = lines.scrollTop;
  });
  new ResizeObserver(follow).observe(list); // pictures load late, and tabs open

  function choose(rank) {
    [chosen, most, following] = [rank, PAGE_ROWS, true];
    draw();
  }

  function element(row) {
    if (!elements.has(row)) {
      const body = el(".text");
      if (row.digest) {
        body.className = "nbdist-picture jp-RenderedHTMLCommon";
        body.innerHTML = store.pictures[row.digest]; // what the user's code passed to display()
      } else {
        body.append(...coloured(row.text, search.value));
      }
      const label = el("span.label", { title: nameRanks(row.ranks) }, `[${nameRanks(row.ranks)}]`);
      elements.set(row, el(`.row.${row.kind}`, {}, label, " ", body));
    }
    return elements.get(row);
  }

  function draw() {
    const ranks = store.state.ranks ?? [];
    if (!ranks.some(({ rank }) => rank === chosen)) chosen = null;
    strip.draw(ranks, chosen, timeOf);
    const query = search.value.toLowerCase();
    const { rows } = store;
    if (drawn.rows === rows && drawn.query === query && drawn.chosen === chosen && drawn.most === most) return;
    drawn = { rows, query, chosen, most };

    const own = chosen === null ? rows : rows.filter((row) => rangesInclude(row.ranks, chosen));
    const matches = (row) => (row.plain ??= row.text.replace(COLOUR_CODE, "").toLowerCase()).includes(query);
    const found = query ? own.filter(matches) : own;
    setChildren(list, found.slice(-most).map(element));
    earlier.hidden = found.length <= most;
    setText(earlier, `Show earlier lines (${Math.max(0, found.length - most).toLocaleString("en")})`);
    const hits = `${found.length.toLocaleString("en")} of ${own.length.toLocaleString("en")} lines`;
    const silent = !own.length && "no output yet";
    setText(count, [chosen !== null && `Rank ${chosen}`, silent || (query && hits)].filter(Boolean).join(": "));
    all.setAttribute("aria-pressed", chosen === null);
    tools.hidden = !rows.length && chosen === null && !query;
    lines.hidden = !found.length;
    follow();
  }

  return { node, draw };
}
