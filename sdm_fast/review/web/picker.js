// The class picker: a combobox that selects an existing class or names a new one.

import { app, getClassColor, getSortedClasses } from "./app.js";
import { OUTLIER_LABEL, clamp, createElement, formatLabel, showDialog } from "./dom.js";

const MAX_OPTIONS = 100;

/** Return a comparison key like that of `normalize_class_name`. The server has the final say. */
function normalizeName(name) {
  return name.normalize("NFKC").toLowerCase().replaceAll(" ", "").replace(/\.+$/, "");
}

/** Return the options that match `query`, the best first. `excludedName` is treated as if it were no class. */
function findOptions(query, excludedName) {
  const names = [...getSortedClasses().map(({ name }) => name).filter((name) => name !== excludedName), OUTLIER_LABEL];
  const key = normalizeName(query);
  const options = names.map((label) => ({ label, key: normalizeName(formatLabel(label)) }));
  const matches = options.filter((option) => option.key.includes(key));
  const exact = matches.filter((option) => option.key === key);
  const prefixed = matches.filter((option) => option.key !== key && option.key.startsWith(key));
  const others = matches.filter((option) => !option.key.startsWith(key));
  const created = query && !exact.length ? [{ label: query, isNew: true }] : [];
  // A rename must not merge by accident. Otherwise "fo" more likely means "forest", but "shirt" is not "t-shirt".
  const best = excludedName === undefined ? [...prefixed.slice(0, MAX_OPTIONS), ...created] : [...created, ...prefixed];
  return [...exact, ...best, ...others].slice(0, MAX_OPTIONS + 2);
}

function createOptionElement(option, index, notes) {
  const marker = createElement("span.class-marker", {}, app.keysByClass.get(option.label) ?? (option.isNew ? "+" : ""));
  marker.style.setProperty("--class-color", getClassColor(option.label));
  const note = createElement("small", {}, option.isNew ? notes.created : notes.existing);
  const title = createElement("span.title", {}, formatLabel(option.label));
  return createElement("li", { id: `option-${index}`, role: "option" }, marker, title, note);
}

/** Ask for a class, and pass it to `onPick`. With `renamedClass`, picking an existing class means a merge. */
export function openPicker({ title, onPick, renamedClass }) {
  const isRename = renamedClass !== undefined;
  const notes = isRename ? { created: "Rename", existing: "Merge into this" } : { created: "New class", existing: "" };
  const list = createElement("ul", { id: "picker-options", role: "listbox", ariaLabel: "Classes" });
  const input = createElement("input", { value: renamedClass ?? "", maxLength: 200, spellcheck: false });
  Object.assign(input, { role: "combobox", ariaLabel: "Class", ariaExpanded: true, autocomplete: "off" });
  input.placeholder = app.state.classes.length ? "Type a class, or a new name" : "Type a name for your first class";
  input.setAttribute("aria-controls", list.id);
  let options = [];
  let highlightedIndex = 0;

  function highlightOption(index) {
    highlightedIndex = clamp(index, 0, options.length - 1);
    [...list.children].forEach((item, other) => (item.ariaSelected = other === highlightedIndex));
    list.children[highlightedIndex]?.scrollIntoView({ block: "nearest" });
    input.setAttribute("aria-activedescendant", `option-${highlightedIndex}`);
  }

  function pickOption({ label }) {
    dialog.close();
    onPick(label);
  }

  function renderOptions() {
    options = findOptions(input.value.normalize("NFC").trim(), renamedClass);
    const items = options.map((option, index) => createOptionElement(option, index, notes));
    items.forEach((item, index) => (item.onclick = () => pickOption(options[index])));
    list.replaceChildren(...items);
    highlightOption(0);
  }

  input.oninput = renderOptions;
  input.onkeydown = (event) => {
    if (event.isComposing) return;
    if (event.key === "ArrowDown") highlightOption(highlightedIndex + 1);
    else if (event.key === "ArrowUp") highlightOption(highlightedIndex - 1);
    else if (event.key !== "Enter") return;
    else if (input.value.trim() || highlightedIndex > 0) pickOption(options[highlightedIndex]);
    event.preventDefault();
  };
  const dialog = showDialog("picker", title, input, list);
  input.focus();
  input.select();
  renderOptions();
}
