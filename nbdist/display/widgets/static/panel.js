// The control panel. While a cell runs the kernel hears no message, so whatever needs one is
// disabled then, and Interrupt goes through JupyterLab's own command.

const RENEW_MS = 30000;
const SILENCE_MS = 10000; // a healthy cluster's figures come every second
const DOING = {
  start: "Starting", restart: "Restarting", stop: "Stopping", heal: "Healing", resize: "Resizing",
  p2p: "Timing pairs of ranks", collectives: "Timing collectives",
};
const QUESTIONS = {
  restart: "Restart the ranks? Their variables will be lost, unless %nbdist snapshot or %nbdist save DIR has kept them.",
  stop: "Stop the cluster? Its variables will be lost, unless %nbdist save DIR has kept them.",
};

function disable(control, reason) {
  control.disabled = Boolean(reason);
  control.title = reason || "";
}

function tabsView(pages, onChoose) {
  const id = `nbdist-${Math.random().toString(36).slice(2)}`;
  const list = el(".tabs", { role: "tablist" });
  const tabs = Object.entries(pages).map(([name, page]) => {
    const about = { type: "button", role: "tab", id: `${id}-${name}`, "aria-controls": `${id}-${name}-page` };
    const tab = list.appendChild(el("button.tab", { ...about, onclick: () => choose(name) }, name));
    const panel = el(".page", { role: "tabpanel", id: `${id}-${name}-page`, "aria-labelledby": tab.id }, ...page);
    return { name, tab, panel };
  });

  function show(chosen) {
    for (const { name, tab, panel } of tabs) {
      tab.setAttribute("aria-selected", name === chosen);
      tab.tabIndex = name === chosen ? 0 : -1;
      panel.hidden = name !== chosen;
    }
  }

  function choose(name) {
    show(name);
    onChoose(name);
  }

  arrowKeys(list, (tab) => tab.click());
  show(tabs[0].name);
  return el(".tabbed", {}, list, ...tabs.map(({ panel }) => panel));
}

function clusterView(store, act) {
  const table = tableView(store);
  const output = outputView(store);
  const topology = el(".scroll", { tabindex: 0 });
  const stacks = el(".code", { tabindex: 0, "aria-label": "Stacks" });
  const stacksAt = el("span.quiet");
  const refresh = button("Refresh", () => act("stacks"));
  const kind = el("select.input", { "aria-label": "What to time" },
    el("option", { value: "p2p" }, "Pairs of ranks (p2p)"),
    el("option", { value: "collectives" }, "Collectives"));
  const run = button("Run", () => act(kind.value));
  const timings = el(".picture.timings");
  const metrics = el(".picture.metrics");
  for (const each of [timings, metrics]) each.classList.add("jp-RenderedHTMLCommon");
  const node = tabsView({
    Ranks: [table.node],
    Output: [output.node, el(".quiet", {}, "The latest lines of each rank. %nbdist logs shows them all.")],
    Metrics: [metrics],
    Stacks: [el(".bar", {}, refresh, stacksAt), stacks],
    Topology: [topology],
    Timings: [el(".bar", {}, kind, run), timings],
  }, (name) => name === "Stacks" && !store.state.busy && act("stacks"));

  function draw(unreachable, blocked) {
    const { state } = store;
    table.draw();
    output.draw();
    fill(topology, state.topology?.text, () =>
      state.topology ? [el("img", { src: `data:image/svg+xml;base64,${state.topology.svg}`, alt: state.topology.text })] : []);
    setText(stacks, state.stacks?.text ?? "");
    stacks.hidden = !state.stacks;
    const taken = state.stacks ? `Taken at ${state.stacks.at}. ` : "";
    setText(stacksAt, `${taken}Renewed every 5 s while a rank waits for others.`);
    // A result's own markup, whose script adds its menus and its theme. innerHTML would not run that.
    for (const [place, markup] of [[timings, state.timings], [metrics, state.metrics]]) {
      fill(place, markup, () => [document.createRange().createContextualFragment(markup)]);
    }
    disable(refresh, unreachable);
    disable(run, blocked);
  }

  return { node, draw };
}

function panelView(store) {
  const act = (action) => store.send({ action });
  let asking = null;

  function ask(action) {
    const from = asking;
    asking = action;
    draw();
    (action ? keep : controls[from]).focus();
  }

  const title = el("span.title");
  const left = el("span.quiet");
  const controls = {
    interrupt: button("Interrupt", () => store.state.busy || act("interrupt")),
    heal: button("Heal", () => act("heal")),
    resize: button("Resize", () => act("resize")),
    restart: button("Restart", () => ask("restart")),
    stop: button("Stop", () => ask("stop")),
  };
  const close = button("×", () => act("close"), { "aria-label": "Close the panel" });
  const question = el("span");
  const confirm = button("", () => {
    act(asking);
    ask(null);
  });
  confirm.classList.add("nbdist-danger");
  const keep = button("Cancel", () => ask(null));
  const dialog = el(".bar.warning", {
    role: "alertdialog",
    "aria-label": "Are you sure?",
    onkeydown: (event) => event.key === "Escape" && ask(null),
  }, question, confirm, keep);
  const doing = el("span.status", { role: "status" });
  const spent = el("span.time");
  const cancel = button("Cancel", () => act("interrupt"));
  const progress = el(".bar", {}, doing, spent, cancel);
  const reportText = el("span.spring", { role: "status" });
  const dismiss = button("Dismiss", () => act("dismiss"));
  const report = el(".report", {}, reportText, dismiss);
  const fault = el(".error", { role: "alert" });
  const backups = el(".quiet.backups");
  const form = formView(store);
  const running = clusterView(store, act);
  const node = el(".panel", {},
    el(".bar", {}, el("b", {}, "nbdist"), title, left, el("span.spring"), el(".bar", {}, ...Object.values(controls), close)),
    dialog, fault, backups, form.node, progress, report, running.node);

  function draw() {
    const { busy, cluster, ranks, task } = store.state;
    const working = ranks.some(({ state }) => !["idle", "dead", "released"].includes(state));
    const silence = store.silent && "No news from the kernel. These figures are old.";
    const unreachable = silence || (busy && "The kernel is running a cell.");
    const tasked = unreachable || (task?.running && `${DOING[task.name]} is under way.`);
    const blocked = tasked || (working && "The ranks are busy.") || (cluster?.fault && "The cluster needs a restart.");

    setText(title, cluster ? cluster.headline : busy ? "No cluster. The kernel is busy." : "No cluster is running.");
    const waiting = cluster?.waitingNodes?.length;
    setText(left, [
      cluster?.secondsLeft != null && `job ends in ${duration(cluster.secondsLeft)}`,
      waiting && (waiting === 1 ? "1 node waits" : `${waiting} nodes wait`),
    ].filter(Boolean).join(", "));
    for (const control of Object.values(controls)) control.hidden = !cluster;
    const linked = busy && Boolean(node.closest(".jp-OutputArea"));
    if (linked) controls.interrupt.dataset.commandlinkerCommand = "notebook:interrupt-kernel";
    else delete controls.interrupt.dataset.commandlinkerCommand;
    disable(controls.interrupt, busy
      ? !linked && "Use the notebook's own interrupt button."
      : !working && !task?.running && "Nothing is running.");
    disable(controls.heal, blocked);
    controls.resize.hidden = !waiting;
    disable(controls.resize, blocked);
    controls.resize.title ||= `Take in ${cluster?.waitingNodes?.join(", ")}`;
    disable(controls.restart, tasked || (working && "The ranks are busy. Interrupt them first."));
    disable(controls.stop, tasked);
    disable(close, tasked); // or a job could stay queued with no way to cancel it
    for (const control of [cancel, dismiss]) disable(control, unreachable);

    if (asking && (!cluster || controls[asking].disabled)) asking = null;
    dialog.hidden = !asking;
    setText(question, QUESTIONS[asking] ?? "");
    setText(confirm, asking ? `Yes, ${asking}` : "");
    progress.hidden = !task?.running;
    cancel.hidden = task?.name === "stop";
    const told = task?.running ? task.text || DOING[task.name] : "";
    fill(doing, told, () => [stateMark("running"), el("span", {}, told)]);
    setText(spent, duration(task?.seconds ?? 0));
    report.hidden = !task || task.running || !task.text;
    report.classList.toggle("nbdist-error", Boolean(task?.failed));
    setText(reportText, report.hidden ? "" : task.text);
    setText(fault, silence || cluster?.fault || cluster?.outage || "");
    fault.hidden = !fault.textContent;
    setText(backups, cluster?.backups ?? "");
    backups.hidden = !backups.textContent;

    form.node.hidden = Boolean(cluster);
    running.node.hidden = !cluster;
    if (cluster) running.draw(unreachable, blocked);
    else form.draw(Boolean(tasked));
  }

  return { node, draw };
}

/** Tells the kernel whether the panel is on the page. It reads nothing for one that is not. */
function reportPresence(store) {
  store.onChange ??= (changed) => remember(store, changed);
  const shown = store.views.size > 0;
  const now = Date.now();
  const { cluster } = store.state;
  const silent = Boolean(cluster && !cluster.fault && performance.now() - store.receivedAt > SILENCE_MS);
  if (silent !== store.silent) store.redraw();
  store.silent = silent;
  if (shown !== Boolean(store.reportedShown)) store.send({ action: shown ? "shown" : "gone" });
  // Messages may have been lost with the connection, so ask for everything again.
  else if (shown && (silent || store.lost) && now - store.reportedAt > SILENCE_MS) store.send({ action: "shown" });
  else if (shown && !store.state.busy && now - store.reportedAt > RENEW_MS) store.send({ action: "renew" });
  else return;
  [store.reportedShown, store.reportedAt] = [shown, now];
}

export default widget(panelView, reportPresence);
