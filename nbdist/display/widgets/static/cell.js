// A running cell.

function cellView(store) {
  const age = () => store.state.age + (performance.now() - store.receivedAt) / 1000;

  /** How long a rank has been in the cell. The clock stops when it leaves. */
  function secondsOf({ state, began, since }) {
    return (["done", "failed"].includes(kindOf(state)) ? since : age()) - began;
  }

  const notes = el(".notes");
  const summary = el(".summary");
  const status = el(".status", { role: "status" });
  const output = outputView(store, (rank) => duration(secondsOf(rank)));
  const node = el(".cell", {}, notes, status, summary, output.node);

  function draw() {
    const { ranks, status: text } = store.state;
    fill(notes, store.state.notes, () =>
      store.state.notes.map(([note, warning]) => el(warning ? ".warning" : ".quiet", {}, note)));
    const waited = ranks.length ? "" : ` (${duration(age())})`;
    fill(status, [text, waited], () => (text ? [stateMark("waiting"), el("span", {}, text + waited)] : []));
    // Small chips have no room for words, so their states are spelled out above them.
    const groups = ranks.length > MOST_WIDE_CHIPS ? [...groupBy(ranks, ({ state }) => state)] : [];
    const told = groups.map(([state, own]) => [
      state,
      nameRanks(formatRanges(own.map(({ rank }) => rank))),
      duration(Math.max(...own.map(secondsOf))),
    ]);
    fill(summary, told, () =>
      told.map(([state, who, time]) =>
        el("span", {}, stateMark(state), el("b", {}, state), el("span", {}, who), el("span.time", {}, time))));
    output.draw();
    node.classList.toggle("nbdist-drawn", !store.lost); // this hides the text that stands in for it
  }

  return { node, draw };
}

export default widget(cellView, (store) => store.redraw());
