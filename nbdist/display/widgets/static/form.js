// The panel's form. The kernel describes its fields and checks what is typed.

const CHECK_MS = 150;

function formView(store) {
  const inputs = new Map();
  let timer = null;
  let shown = null; // the kernel's form, as last copied into the fields

  const textOf = (input) => (input.type === "checkbox" ? (input.checked ? "on" : "") : input.value);
  const texts = () => Object.fromEntries([...inputs].map(([name, { input }]) => [name, textOf(input)]));

  function send(action) {
    clearTimeout(timer);
    timer = null;
    store.send({ action, texts: texts() });
  }

  function field({ name, flag, help, hint, kind, choices }) {
    const id = `nbdist-${name}-${Math.random().toString(36).slice(2)}`;
    const shared = { id, name, "aria-describedby": `${id}-error`, "aria-description": help };
    const options = choices.map((choice) => el("option", { value: choice }, choice));
    const input = {
      switch: () => el("input", { ...shared, type: "checkbox" }),
      choice: () => el("select.input", shared, el("option", { value: "" }, "default"), ...options),
      text: () => el("input.input", { ...shared, placeholder: hint, spellcheck: false, autocomplete: "off" }),
    }[kind]();
    const error = el(".error", { id: `${id}-error`, role: "alert", hidden: "" });
    const node = el(".field", { title: help }, el("label", { for: id }, flag), input, error);
    if (kind === "text" && choices.length) {
      input.setAttribute("list", `${id}-list`);
      node.append(el("datalist", { id: `${id}-list` }, ...options));
    }
    inputs.set(name, { input, error, help });
    return node;
  }

  const sections = el("fieldset.sections");
  const help = el(".help.quiet", { "aria-hidden": "true" });
  const general = el(".error", { role: "alert", hidden: "" });
  const magic = el("code.magic", { "aria-label": "The same as a magic" });
  const copy = button("Copy", copyMagic);
  const start = el("button.button.primary", { type: "submit" }, "Start");
  const node = el("form.form", {
    novalidate: "",
    onsubmit: (event) => {
      event.preventDefault();
      send("start");
    },
    onkeydown: (event) => {
      // JupyterLab stops Enter in a field from submitting its form.
      if (event.key !== "Enter" || event.isComposing || !event.target.matches("input")) return;
      event.preventDefault();
      node.requestSubmit();
    },
    oninput: () => {
      clearTimeout(timer);
      timer = setTimeout(() => send("form"), CHECK_MS);
    },
    onfocusin: ({ target }) => inputs.has(target.name) && setText(help, inputs.get(target.name).help),
  }, sections, help, general, el(".bar", {}, start, magic, copy));

  function copyMagic() {
    getSelection().selectAllChildren(magic);
    // navigator.clipboard is missing on the plain http that many clusters serve.
    if (document.execCommand("copy")) setText(copy, "Copied");
  }

  function draw(locked) {
    const { fields, form } = store.state;
    fill(sections, fields, () =>
      [...groupBy(fields, ({ section }) => section)]
        .sort(([a], [b]) => (a === "More options") - (b === "More options"))
        .map(([title, own]) => {
          const grid = el(".fields", {}, ...own.map(field));
          return title ? el("details", { "data-section": title }, el("summary", {}, title), grid) : grid;
        }));
    sections.disabled = locked;
    start.disabled = locked;
    if (form === shown || timer) return;
    shown = form;
    for (const [name, { input, error }] of inputs) {
      const text = form.texts[name] ?? "";
      if (input.type === "checkbox") input.checked = Boolean(text);
      else if (input !== document.activeElement) input.value = text;
      setText(error, form.errors[name] ?? "");
      error.hidden = !form.errors[name];
      input.setAttribute("aria-invalid", !error.hidden);
      if (!error.hidden) input.closest("details")?.setAttribute("open", "");
    }
    if (form.texts.launcher === "slurm") sections.querySelector("[data-section=Slurm]")?.setAttribute("open", "");
    setText(general, form.errors[""] ?? "");
    general.hidden = !form.errors[""];
    if (magic.textContent !== store.state.magic) setText(copy, "Copy");
    setText(magic, store.state.magic);
  }

  return { node, draw };
}
