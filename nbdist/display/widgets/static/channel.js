// The browser's end of channel.py: keeps the state, and shows it wherever the output is.

const LOOK_MS = 250;

class Store {
  state = {};
  rows = [];
  pictures = {};
  next = null; // the number of the message that is due; null until one has brought everything
  views = new Set();

  constructor(model) {
    this.send = (message) => model.send(message);
  }

  take({ number, state, rows, pictures }) {
    this.lost = number !== 0 && number !== this.next;
    if (this.lost) return;
    if (number === 0) Object.assign(this, { state: {}, rows: [], pictures: {} });
    this.next = number + 1;
    this.receivedAt = performance.now();
    Object.assign(this.state, state);
    if (rows) {
      this.rows = rows.flatMap((edit) => {
        if (edit.length === 2) return this.rows.slice(...edit);
        const [ranks, kind, text, digest] = edit;
        return [{ ranks, kind, text, digest }];
      });
      const known = { ...this.pictures, ...pictures };
      this.pictures = Object.fromEntries(this.rows.map(({ digest }) => [digest, known[digest]]));
    }
    this.onChange?.(state);
    this.redraw();
  }

  /** At most once a frame, and not at all in a hidden tab. */
  redraw() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      if (this.next === null) return;
      for (const view of this.views) {
        view.node.style.display = "";
        view.draw();
      }
    });
  }
}

/** anywidget drops every message, for good, if a busy page took over 2 s to load this script. */
async function listenDirectly(model, store) {
  const { comm } = await model.widget_manager.get_model(model.get("slot").split("-").at(-1));
  comm?.on_msg(({ content: { data } }) => data.method === "custom" && store.take(data.content));
}

/** A module for anywidget. `build(store)` gives a view, `{node, draw}`. */
function widget(build, onLook = () => {}) {
  return () => {
    let store;

    function mount(place) {
      const view = build(store);
      const before = [...place.childNodes];
      view.node.classList.add("nbdist", "mathjax_ignore", "tex2jax_ignore");
      // Or JupyterLab would take Enter for itself, and "d d" would delete the cell.
      view.node.addEventListener("focusin", ({ target }) => (target.dataset.lmSuppressShortcuts = "true"));
      view.node.style.display = "none"; // until there is something to draw
      store.views.add(view);
      place.replaceChildren(view.node);
      store.redraw();
      return () => {
        store.views.delete(view);
        place.replaceChildren(...before);
      };
    }

    function initialize({ model }) {
      store = new Store(model);
      model.on("msg:custom", (message) => store.take(message));
      if (model.get("slot")) listenDirectly(model, store);
      const slots = document.getElementsByClassName(model.get("slot"));
      const mounted = new Map();

      function look() {
        for (const [slot, unmount] of mounted) {
          if (slot.isConnected) continue;
          unmount();
          mounted.delete(slot);
        }
        for (const slot of [...slots]) if (!mounted.has(slot)) mounted.set(slot, mount(slot));
        onLook(store);
      }

      function stop() {
        clearInterval(timer);
        for (const unmount of mounted.values()) unmount();
        mounted.clear();
      }

      const timer = setInterval(look, LOOK_MS);
      look();
      for (const event of ["destroy", "comm:close"]) model.on(event, stop);
      model.on("comm_live_update", stop); // the kernel restarts
      return stop;
    }

    return { initialize, render: ({ el: place }) => mount(place) };
  };
}
