// This script only filters, sorts and renders. Python computes every value, and every line of CSV and LaTeX.

const FILTER_NAMES = ["model", "prompt", "dataset", "variant"];
const LABEL_NAMES = ["entailed", "not entailed", "unparsed", "failed", ""];
const [ENTAILED, NOT_ENTAILED, UNPARSED, FAILED] = [0, 1, 2, 3];
const [INITIAL_ROW_LIMIT, INITIAL_PAIR_LIMIT] = [100, 5];
const MAX_KEY_COLUMNS = 4;
// The width of an A4 page within its margins, in pixels.
const PRINT_WIDTH = 700;

const getElement = (id) => document.getElementById(id);
const selectAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const normalizeText = (text) => text.normalize("NFKC").toLowerCase().replace(/[‘’]/g, "'").replace(/\s+/g, " ").trim();
const isIncorrect = (label, goldLabel) => label <= UNPARSED && label !== goldLabel;

/** Create an element. A string in `children` becomes a text node, and is never parsed as markup. */
function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Parse the base64-encoded, gzipped JSON in the element with this `id`. */
function loadEmbeddedJson(id) {
  const binary = atob(getElement(id).textContent);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function copyToClipboard(text, description) {
  const isCopied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
  getElement("status").textContent = isCopied
    ? `Copied ${description}.`
    : "The browser denied clipboard access. Use the files in this page's directory.";
  setTimeout(() => getElement("status").replaceChildren(), 4000);
}

// The filter, the search and the open tables. The URL fragment stores this state.
let state = new URLSearchParams();

/** Test whether any of `values` matches the filter `name`. A row that has no such values always matches. */
function matchesFilter(name, values) {
  return !values || !state.has(name) || values.some((value) => state.has(name, value));
}

function saveState() {
  history.replaceState(null, "", `#${state}`);
}

function buildSearchLink(query) {
  const entries = Object.entries(query).flatMap(([name, values]) => values.map((value) => [name, value]));
  return `#${new URLSearchParams([...entries, ["at", "predictions"]])}`;
}

function loadState() {
  state = new URLSearchParams(location.hash.slice(1));
  for (const control of selectAll("form [name]")) {
    control.querySelector(".linked")?.remove();
    // A link can select several values, or one that is not among the options.
    const value = state.getAll(control.name).join(" + ");
    if (control.options && ![...control.options].some((option) => option.value === value)) {
      control.append(createElement("option", { className: "linked", value }, value));
    }
    control.value = value;
  }
  for (const id of state.getAll("open")) getElement(id)?.setAttribute("open", "");
  renderPage();
  const target = getElement(state.get("at"));
  target?.scrollIntoView();
  target?.focus({ preventScroll: true });
}

function renderPage() {
  for (const element of selectAll("[data-model]")) element.hidden = !matchesFilter("model", [element.dataset.model]);
  getElement("unfiltered").hidden = !FILTER_NAMES.some((name) => state.has(name));
  for (const table of tables) table.renderTable();
  search.runSearch();
}

class TableView {
  constructor(details, data) {
    Object.assign(this, { details, data, rowLimit: INITIAL_ROW_LIMIT, sortOrder: null });
    // The leading text columns share one sticky cell, which stays visible during horizontal scrolling.
    const firstNumericIndex = data.columns.findIndex((column) => column.is_numeric);
    this.keyColumnCount = Math.min(MAX_KEY_COLUMNS, Math.max(1, firstNumericIndex));
    const isOpenByDefault = details.open;
    details.addEventListener("toggle", () => {
      if (!isOpenByDefault) {
        state.delete("open", details.id);
        if (details.open) state.append("open", details.id);
        saveState();
        this.renderTable();
      } else if (details.open && this.renderedState !== `${state}`) this.renderTable();
    });
    details.querySelector("[data-more]").addEventListener("click", () => {
      this.rowLimit *= 5;
      this.renderTable();
    });
    for (const button of selectAll("[data-copy]", details)) {
      button.addEventListener("click", () => {
        const [format, rows] = [button.dataset.copy, this.selectRows()];
        const [header, footer] = data[format];
        const lines = [...header, ...rows.map((row) => row[format]), ...footer];
        copyToClipboard(`${lines.join("\n")}\n`, `${formatCount(rows.length, "row")}, with every column`);
      });
    }
  }

  /** Return the rows that match the filter, in `sortOrder`. Rows without a number sort last. */
  selectRows() {
    const rows = this.data.rows.filter((row) => FILTER_NAMES.every((name) => matchesFilter(name, row.query[name])));
    if (!this.sortOrder) return rows;
    const { columnIndex, sign } = this.sortOrder;
    const compareCells = this.data.columns[columnIndex].is_numeric
      ? ([, , , a], [, , , b]) => a === null || b === null ? (a === null) - (b === null) : sign * (a - b)
      : ([a], [b]) => sign * a.localeCompare(b, "en", { numeric: true });
    return rows.sort((a, b) => compareCells(a.cells[columnIndex], b.cells[columnIndex]));
  }

  renderTable(rowLimit = this.rowLimit) {
    if (!this.details.open) return;
    this.renderedState = `${state}`;
    const { columns } = this.data;
    const rows = this.selectRows();
    const keyIndices = [...columns.keys()].slice(0, this.keyColumnCount);
    const valueIndices = [...columns.keys()].slice(this.keyColumnCount)
      .filter((index) => matchesFilter("dataset", columns[index].query.dataset));
    const headings = valueIndices.map((index) =>
      this.createHeading([index], columns[index].is_numeric ? "number" : "")
    );
    const header = createElement("tr", {}, this.createHeading(keyIndices, "label"), ...headings);
    const body = rows.slice(0, rowLimit).map((row) => {
      const keys = keyIndices.flatMap((index) => [createElement("span", {}, row.cells[index][0]), " "]);
      const keyCell = createElement("th", { className: "label", scope: "row" }, ...keys);
      return createElement("tr", {}, keyCell, ...valueIndices.map((index) => this.createCell(row, index)));
    });
    const table = createElement("table", {}, createElement("thead", {}, header), createElement("tbody", {}, ...body));
    this.details.querySelector(".scroll").replaceChildren(table);
    const hasMoreRows = body.length < rows.length;
    const hiddenCount = this.data.rows.length - rows.length;
    const prefix = hasMoreRows ? `The first ${body.length.toLocaleString("en")} of ` : "";
    const suffix = hiddenCount ? ` The filter hides ${hiddenCount.toLocaleString("en")}.` : "";
    this.details.querySelector(".count").textContent = `${prefix}${formatCount(rows.length, "row")}.${suffix}`;
    this.details.querySelector("[data-more]").hidden = !hasMoreRows;
  }

  createHeading(columnIndices, className) {
    const buttons = columnIndices.map((columnIndex) => {
      const onclick = () => {
        this.sortOrder = { columnIndex, sign: this.sortOrder?.columnIndex === columnIndex ? -this.sortOrder.sign : 1 };
        this.renderTable();
        this.details.querySelector(`thead [value="${columnIndex}"]`).focus();
      };
      const { heading } = this.data.columns[columnIndex];
      return createElement("button", { value: columnIndex, title: "Sort", onclick }, heading);
    });
    const direction = this.sortOrder?.sign > 0 ? "ascending" : "descending";
    const ariaSort = columnIndices.includes(this.sortOrder?.columnIndex) ? direction : null;
    return createElement("th", { className, scope: "col", ariaSort }, ...buttons.flatMap((button) => [button, " "]));
  }

  createCell(row, columnIndex) {
    const [[text, detail, isBold], column] = [row.cells[columnIndex], this.data.columns[columnIndex]];
    if (!column.is_numeric || !text) return createElement("td", { className: text.length > 50 ? "prose" : "" }, text);
    const query = { ...row.query, ...column.query };
    // A subset contains only instances of the row's variants, so it does not apply to a column with other variants.
    if (column.query.variant) delete query.pairs;
    const link = createElement("a", { href: buildSearchLink(query) }, isBold ? createElement("b", {}, text) : text);
    return createElement("td", { className: "number" }, link, " ", createElement("small", {}, detail));
  }

  /** Render every row, and scale the table down to `PRINT_WIDTH`. */
  renderForPrint() {
    if (!this.details.open) return;
    this.renderTable(Infinity);
    const table = this.details.querySelector("table");
    table.className = "printed";
    table.style.zoom = Math.min(1, PRINT_WIDTH / table.offsetWidth);
  }
}

/** An instance is one variant of a pair. Its predictions are the indices `start` to `end` of the arrays in `data`. */
class PredictionSearch {
  constructor(data) {
    Object.assign(this, { data, pairs: [] });
    let start = 0;
    for (const [index, instance] of data.instances.entries()) {
      const goldLabel = instance.gold === "entailment" ? ENTAILED : NOT_ENTAILED;
      Object.assign(instance, { index, start, end: start + instance.count, goldLabel });
      start = instance.end;
      if (this.pairs.at(-1)?.index !== instance.pair_index) {
        this.pairs.push({ index: instance.pair_index, instances: [], text: "" });
      }
      this.pairs.at(-1).instances.push(instance);
      this.pairs.at(-1).text += `${normalizeText(`${instance.premise} ${instance.hypothesis}`)}\n`;
    }
    getElement("search").elements.pairs.append(...data.subsets.map(({ subset }) => new Option(subset, subset)));
    getElement("more").addEventListener("click", () => this.renderMorePairs());
  }

  runSearch() {
    const { sources, source_index: sourceIndices, label: labels, subsets } = this.data;
    this.isSourceSelected = sources.map(({ model, prompt }) =>
      matchesFilter("model", [model]) && matchesFilter("prompt", [prompt])
    );
    const [searchText, outcome] = [normalizeText(state.get("q") ?? ""), state.get("outcome")];
    const subsetIndices = state.has("pairs") &&
      new Set(subsets.find(({ subset }) => state.has("pairs", subset))?.instance_indices);
    const [datasets, variants] = ["dataset", "variant"].map((name) => state.has(name) && new Set(state.getAll(name)));
    const isCorrectOnMet = new Array(sources.length);
    const predicates = new Map([
      ["right", (index, gold) => labels[index] === gold],
      ["wrong", (index, gold) => isIncorrect(labels[index], gold)],
      ["unk", (index) => labels[index] === UNPARSED],
      ["failed", (index) => labels[index] === FAILED],
      ["lost", (index, gold) => isIncorrect(labels[index], gold) && isCorrectOnMet[sourceIndices[index]] === true],
      ["gained", (index, gold) => labels[index] === gold && isCorrectOnMet[sourceIndices[index]] === false],
    ]);
    const matchesOutcome = predicates.get(outcome) ?? (() => true);
    let predictionCount = 0;
    this.matches = this.pairs.filter(({ instances, text }) => {
      const [first] = instances;
      if (datasets && !datasets.has(first.dataset)) return false;
      if (searchText && !text.includes(searchText) && normalizeText(first.pair_id) !== searchText) return false;
      isCorrectOnMet.fill(null);
      for (let index = first.start; index < first.end && first.variant === "met"; index++) {
        if (labels[index] <= UNPARSED) isCorrectOnMet[sourceIndices[index]] = labels[index] === first.goldLabel;
      }
      const previousCount = predictionCount;
      for (const instance of instances) {
        if (variants && !variants.has(instance.variant)) continue;
        if (subsetIndices && !subsetIndices.has(instance.index)) continue;
        if (["lost", "gained"].includes(outcome) && instance.goldLabel !== first.goldLabel) continue;
        for (let index = instance.start; index < instance.end; index++) {
          if (this.isSourceSelected[sourceIndices[index]] && matchesOutcome(index, instance.goldLabel)) {
            predictionCount++;
          }
        }
      }
      return predictionCount > previousCount;
    });
    this.summary = `${formatCount(this.matches.length, "pair")} and ${
      formatCount(predictionCount, "prediction")
    } match.`;
    getElement("predictions").classList.toggle("searched", ["q", "outcome", "pairs"].some((name) => state.has(name)));
    getElement("list").replaceChildren();
    this.renderMorePairs();
  }

  renderMorePairs() {
    const list = getElement("list");
    const start = list.children.length;
    list.append(...this.matches.slice(start, 2 * start + INITIAL_PAIR_LIMIT).map((pair) => this.createPairCard(pair)));
    const hasMorePairs = list.children.length < this.matches.length;
    const suffix = hasMorePairs ? ` The first ${formatCount(list.children.length, "pair")} are below.` : "";
    getElement("count").textContent = this.summary + suffix;
    getElement("more").hidden = !hasMorePairs;
  }

  createPairCard({ instances }) {
    const [{ dataset, pair_id, goldLabel }] = instances;
    const name = createElement("b", {}, `${dataset} ${pair_id}`);
    const title = createElement("p", {}, name, ` · gold label: ${LABEL_NAMES[goldLabel]}`);
    const panels = instances
      .filter(({ variant }) => variant === "met" || matchesFilter("variant", [variant]))
      .map((instance) => this.createInstancePanel(instance));
    return createElement("article", {}, title, createElement("div", { className: "instances" }, ...panels));
  }

  createInstancePanel(instance) {
    const sentences = ["premise", "hypothesis"].map((side, sideIndex) => {
      const words = instance[side].trim().split(/\s+/);
      const runs = instance.diff[sideIndex].flatMap((wordCount, runIndex) => {
        const text = words.splice(0, wordCount).join(" ");
        return text ? [runIndex % 2 ? createElement("mark", {}, text) : text, " "] : [];
      });
      return createElement("p", { dir: "auto" }, createElement("small", {}, `${side} `), ...runs, words.join(" "));
    });
    const list = createElement("ul", {});
    for (let index = instance.start; index < instance.end; index++) {
      if (this.isSourceSelected[this.data.source_index[index]]) {
        list.append(this.createPredictionItem(index, instance.goldLabel));
      }
    }
    const variant = createElement("b", {}, instance.variant);
    const title = createElement("p", { className: "note" }, variant, ` · overlap ${instance.overlap}`);
    return createElement("div", {}, title, ...sentences, list);
  }

  createPredictionItem(index, goldLabel) {
    const { data } = this;
    const { model, prompt, seed } = data.sources[data.source_index[index]];
    const [label, answer, score] = [data.label[index], data.answers[data.answer_index[index]], data.score[index]];
    const symbol = isIncorrect(label, goldLabel) ? "✗ " : label === goldLabel ? "✓ " : "";
    const inequality = data.is_bound[index] ? (score < 0 ? "≤ " : "≥ ") : "";
    const parts = [LABEL_NAMES[label], answer && `“${answer}”`, score !== null && `score ${inequality}${score / 100}`];
    const prefix = `${symbol}${model}, ${prompt}${seed ? `, seed ${seed}` : ""}: `;
    const className = isIncorrect(label, goldLabel) ? "incorrect" : "";
    return createElement("li", { className }, prefix, parts.filter(Boolean).join(" · "));
  }
}

const [tableData, predictionData] = await Promise.all(["table-data", "prediction-data"].map(loadEmbeddedJson));
const tables = Object.entries(tableData).map(([name, data]) => new TableView(getElement(name), data));
const search = new PredictionSearch(predictionData);

for (const form of selectAll("form")) {
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    state.delete(target.name);
    target.querySelector(".linked")?.remove();
    if (target.value) state.set(target.name, target.value);
    if (form.id === "search") state.set("at", "predictions");
    saveState();
    if (form.id === "search") search.runSearch();
    else renderPage();
  });
}
getElement("clear").addEventListener("click", () => {
  state = new URLSearchParams(state.getAll("open").map((name) => ["open", name]));
  saveState();
  loadState();
});
for (const link of selectAll("nav a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    state.set("at", link.hash.slice(1));
    saveState();
    loadState();
  });
}
for (const button of selectAll("[data-text]")) {
  button.addEventListener("click", () => copyToClipboard(getElement(button.dataset.text).textContent, "the text"));
}
addEventListener("hashchange", loadState);
addEventListener("beforeprint", () => tables.forEach((table) => table.renderForPrint()));
addEventListener("afterprint", renderPage);
loadState();
document.body.classList.add("ready");
