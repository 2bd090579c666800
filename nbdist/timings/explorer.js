// Makes the figures of document.py live: menus for the heatmaps, and a pair's samples under the pointer.
(() => {
  const make = (tag, style, text = "") => {
    const element = document.createElement(tag);
    element.style.cssText = style;
    element.textContent = text;
    return element;
  };

  const spell = (value, measure) => {
    const names = measure.endsWith("gb_per_s") ? ["GB/s", "MB/s", "kB/s"] : ["s", "ms", "µs"];
    const step = value >= 0.9995 ? 0 : value >= 0.9995e-3 ? 1 : 2;
    const scaled = value * 1000 ** step;
    return `${scaled >= 99.95 ? Math.round(scaled) : scaled.toPrecision(3)} ${names[step]}`;
  };

  const rowOf = (data, view, src, dst) => {
    const [label, rounds, samples, ...values] = data.rows[`${view[0]} ${src} ${dst} ${view[1]}`];
    const measured = Object.fromEntries(data.measures.map(([name], i) => [name, values[i]]));
    return { link: data.labels[label], rounds, samples, measured };
  };

  function paint(svg, data, name, view) {
    const blank = ["Not measured for this backend", 1, 2, "", ""];
    const [title, low, high, lowLabel, highLabel] = data.layers[view.join(" ")] ?? blank;
    svg.querySelector(`[data-title="${name}"]`).textContent = title;
    svg.querySelector(`[data-low="${name}"]`).textContent = lowLabel;
    svg.querySelector(`[data-high="${name}"]`).textContent = highLabel;
    const look = (src, dst) => {
      const value = rowOf(data, view, src, dst).measured[view[2]];
      if (!value) return ["transparent", "transparent", []];
      const share = Math.min(1, Math.max(0, Math.log(value / low) / Math.log(high / low)));
      const colours = data.ramp[Math.round(share * (data.ramp.length - 1))];
      return [...colours, spell(value, view[2]).split(" ")];
    };
    for (const cell of svg.querySelectorAll(`[data-cell^="${name} "]`)) {
      const [, src, dst] = cell.dataset.cell.split(" ");
      const slow = data.slow.includes(`${view[0]} ${src} ${dst}`);
      cell.setAttribute("fill", look(src, dst)[0]);
      cell.setAttribute("stroke", slow ? data.alarm : "none");
      cell.setAttribute("stroke-width", 2.5);
    }
    for (const word of svg.querySelectorAll(`[data-word^="${name} "]`)) {
      const [, src, dst, line] = word.dataset.word.split(" ");
      const [, ink, words] = look(src, dst);
      word.setAttribute("fill", ink);
      if (line !== "*") word.textContent = words[line] ?? "";
    }
  }

  function menus(svg, data, name) {
    const view = data.views[name];
    const bar = make("div", "flex:1;display:flex;flex-wrap:wrap;gap:6px;padding:4px 14px");
    const backends = data.backends.map((each) => [each, each]);
    const choices = [["measure", 2, data.measures], ["size", 1, data.sizes], ["backend", 0, backends]];
    for (const [label, part, options] of choices) {
      const menu = make("select", "font:inherit;color:var(--ink);background:var(--card);border:1px solid var(--rule);border-radius:4px;padding:2px");
      menu.setAttribute("aria-label", label);
      menu.append(...options.map(([value, text]) => new Option(text, value)));
      menu.value = view[part];
      menu.onchange = () => {
        view[part] = menu.value;
        paint(svg, data, name, view);
      };
      bar.append(menu);
    }
    return bar;
  }

  function describe(tip, data, name, src, dst) {
    const view = data.views[name];
    const { link, rounds, samples, measured } = rowOf(data, view, src, dst);
    const [, size] = data.sizes.find(([bytes]) => bytes === Number(view[1]));
    const lines = data.measures
      .filter(([measure]) => measured[measure])
      .map(([measure, label]) => `${label.padEnd(23)}${spell(measured[measure], measure)}`);
    const hosts = [...new Set([data.hosts[src], data.hosts[dst]])].join(" → ");
    tip.replaceChildren(
      make("b", "", `${src} → ${dst}: ${link}`),
      make("div", "", [hosts, `${size} over ${view[0]}`, ...lines].join("\n")),
    );
    if (!samples.length) return;
    const most = Math.max(...samples);
    const bars = make("div", "display:flex;align-items:flex-end;gap:1px;height:40px;margin-top:6px");
    for (const sample of samples) {
      bars.append(make("div", `flex:1;max-width:12px;background:#3b8ad9;min-height:1px;height:${(100 * sample) / most}%`));
    }
    const range = [Math.min(...samples), most].map((each) => spell(each / 1e6, "")).join(" to ");
    tip.append(bars, make("div", "", `${samples.length} of ${rounds} samples, ${range}`));
  }

  function explore(figure, svg, data) {
    const controls = make("div", "display:flex;padding:6px 12px 0 0");
    controls.append(...data.views.map((_, name) => menus(svg, data, name)));
    const tip = make("div", "position:absolute;display:none;z-index:9;pointer-events:none;white-space:pre;padding:6px 8px;border-radius:4px;color:var(--ink);background:var(--ground);border:1px solid var(--quiet)");
    tip.setAttribute("role", "tooltip");
    figure.prepend(controls, tip);
    for (const word of svg.querySelectorAll("[data-word]")) word.style.pointerEvents = "none";
    svg.onpointerleave = () => (tip.style.display = "none");
    svg.onpointermove = (event) => {
      const cell = event.target.dataset.cell;
      tip.style.display = cell ? "block" : "none";
      if (!cell) return;
      describe(tip, data, ...cell.split(" "));
      const frame = figure.getBoundingClientRect();
      const x = event.clientX - frame.left;
      tip.style.left = `${x > frame.width / 2 ? x - tip.offsetWidth - 14 : x + 14}px`;
      // An output cuts off what reaches beyond it.
      const y = Math.min(event.clientY - frame.top + 14, frame.height - tip.offsetHeight);
      tip.style.top = `${Math.max(0, y)}px`;
    };
  }

  for (const image of document.querySelectorAll(".nbdist-figure > img")) {
    const figure = image.parentElement;
    const script = figure.querySelector("script");
    if (!script) continue; // an output that is not trusted
    const bytes = Uint8Array.from(atob(image.src.split(",")[1]), (each) => each.charCodeAt(0));
    const source = new TextDecoder().decode(bytes);
    const svg = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;
    svg.style.cssText = "display:block;max-width:100%;height:auto";
    figure.classList.add("nbdist-chart");
    figure.style.cssText = "position:relative;max-width:864px;margin-bottom:1em;border-radius:6px;background:var(--ground);font:11px/1.4 ui-monospace,Menlo,Consolas,monospace";
    image.replaceWith(svg);
    const data = JSON.parse(script.textContent);
    if (data) explore(figure, svg, data);
  }
})();
